"""Dynamic evaluation (Krause et al. 2018): score a segment, then learn from it.

A copy of the model takes gradient steps, and is drawn back towards the trained weights. Each weight's step is divided
by the root mean square of its gradients: on the training text or, without one, on the segments so far.
"""

import copy
import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import Streams, Window, unbroken_windows
from lm.model import Features, LanguageModel, State
from lm.model.perplexity import Reading
from lm.ops.update import OPTIMIZERS, Rule, Slot, update

SEGMENT = 20
_TUNING_TOKENS = 8000
_BETA2 = 0.999
_DECAY_EVERY = 8  # segments; drawing back is a pass over every weight
_STATISTICS_STREAMS = 20
_STATISTICS_WINDOWS = 400

Statistics = Sequence[Tensor]  # for each weight, the mean square of its gradient for a segment


class DynamicSettings(NamedTuple):
    rate: float
    decay: float  # towards the trained weights, for each segment
    epsilon: float = 5e-4


def _learning_copy(model: LanguageModel) -> LanguageModel:
    learner = copy.deepcopy(model).eval().requires_grad_()
    for stack in learner.stacks:
        stack.flatten_parameters()
    return learner


def _learn(learner: LanguageModel, window: Window, state: State | None) -> tuple[Sequence[Tensor], Features, State]:
    """Returns the gradients of the summed loss divided by SEGMENT, the window's features, and the next state."""
    with torch.enable_grad():
        features = learner(window.inputs.to(learner.device), state)
        loss, state = learner.loss(features, window.targets.to(learner.device), 1 / SEGMENT)
        gradients = torch.autograd.grad(loss, list(learner.parameters()), materialize_grads=True)
    return gradients, features, [part.detach() for part in state]


def gradient_statistics(model: LanguageModel, training: np.ndarray) -> Statistics:
    """Estimates the mean square of each weight's gradient for a segment of the training text.

    The estimate comes from streams that start all across the text. The segments of a batch count as independent.
    """
    learner = _learning_copy(model)
    streams = Streams(training, min(_STATISTICS_STREAMS, len(training)))
    sums = [torch.zeros_like(weight) for weight in learner.parameters()]
    segments = 0
    state = None
    for _, window in zip(range(_STATISTICS_WINDOWS), streams.windows(SEGMENT), strict=False):
        gradients, _, state = _learn(learner, window, state)
        for total, gradient in zip(sums, gradients, strict=True):
            total.addcmul_(gradient, gradient)
        segments += streams.width
    return [total / segments for total in sums]


class _Adaptation:
    """Reads one stream, with weights that have seen only the segments before."""

    def __init__(self, model: LanguageModel, settings: DynamicSettings, statistics: Statistics | None) -> None:
        self._model = model
        self._settings = settings
        self._has_statistics = statistics is not None
        self._learner = _learning_copy(model)
        self._learner.sparse_gradients = model.fused and model.device.type == "cpu"
        self._weights = list(self._learner.parameters())
        self._means = [torch.zeros_like(weight) for weight in self._weights]
        self._squares = [square.clone() for square in statistics or self._means]
        self._state: State | None = None
        self._steps = 0

    def read(self, segment: Window) -> tuple[Tensor, Tensor]:
        """Scores a segment and then learns from it. Returns the losses and the head's inputs from before the update."""
        gradients, features, self._state = _learn(self._learner, segment, self._state)
        losses, _ = self._learner.token_scores(features, segment.targets.to(self._learner.device))
        self._steps += 1
        slots = [Slot(*parts) for parts in zip(self._weights, gradients, self._means, self._squares, strict=True)]
        update(slots, self._rule(), self._learner.fused)
        if self._settings.decay and self._steps % _DECAY_EVERY == 0:
            self._draw_back()
        return losses.flatten(), features.head_input.detach().flatten(0, 1)

    def _rule(self) -> Rule:
        return Rule(
            optimizer=OPTIMIZERS.index("adamw"),  # without momentum, it is RMSprop
            clip=math.inf,
            rate=self._settings.rate,
            beta1=0.0,
            beta2=1.0 if self._has_statistics else _BETA2,
            epsilon=self._settings.epsilon,
            correction1=1.0,
            correction2=1.0 if self._has_statistics else 1 - _BETA2**self._steps,
            average_share=0.0,
        )

    def _draw_back(self) -> None:
        pull = 1 - (1 - self._settings.decay) ** _DECAY_EVERY
        for weight, trained in zip(self._weights, self._model.parameters(), strict=True):
            weight.detach().lerp_(trained.detach(), pull)


def dynamic_losses(
    model: LanguageModel, segments: Iterable[Window], settings: DynamicSettings, statistics: Statistics | None = None
) -> Iterator[Tensor]:
    """Yields each segment's token losses, from weights that have learnt from the segments before it."""
    adaptation = _Adaptation(model, settings, statistics)
    for segment in segments:
        losses, _ = adaptation.read(segment)
        yield losses


def read_dynamically(
    model: LanguageModel, windows: Iterable[Window], settings: DynamicSettings, statistics: Statistics | None
) -> Iterator[Reading]:
    """Reads windows as `read_windows` does, but learns from each segment of each window after scoring it."""
    adaptation = _Adaptation(model, settings, statistics)
    for window in windows:
        segments = map(Window, window.inputs.split(SEGMENT), window.targets.split(SEGMENT))
        losses, head_inputs = zip(*map(adaptation.read, segments), strict=True)
        yield window, torch.cat(losses), torch.cat(head_inputs)


def tune_dynamic(model: LanguageModel, validation: np.ndarray, statistics: Statistics | None = None) -> DynamicSettings:
    """Tunes the rate and then the decay, multiplying each by a factor while the loss on `validation`'s start falls."""

    @functools.cache
    def loss(settings: DynamicSettings) -> float:
        segments = unbroken_windows([validation[:_TUNING_TOKENS]], SEGMENT)
        total = sum(float(losses.sum()) for losses in dynamic_losses(model, segments, settings, statistics))
        return total if math.isfinite(total) else math.inf

    best = DynamicSettings(rate=6e-4, decay=0.005)
    # The decay is only raised: a short text cannot show how far the weights drift on a long one.
    for name, factor, most_trials in (("rate", 2.0, 4), ("rate", 0.5, 6), ("decay", 3.0, 2)):
        for _ in range(most_trials):
            trial = best._replace(**{name: getattr(best, name) * factor})
            if loss(trial) >= loss(best):
                break
            best = trial
    return best
