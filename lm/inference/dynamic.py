"""Dynamic evaluation, after Krause et al. (2018): score a segment, then learn from it.

A copy of the model takes RMS-normalised gradient steps, and is drawn back towards the trained
weights. The root mean square is a running one, so no training text is needed.
"""

import copy
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import Window, unbroken_windows
from lm.model import LanguageModel
from lm.ops.update import OPTIMIZERS, Rule, Slot, update

SEGMENT = 20
_TUNING_TOKENS = 8000
_BETA2 = 0.999
_DECAY_EVERY = 8  # segments; drawing back is a pass over every weight


class DynamicSettings(NamedTuple):
    rate: float
    decay: float  # towards the trained weights, for each segment
    epsilon: float = 5e-4


def dynamic_losses(model: LanguageModel, segments: Iterable[Window], settings: DynamicSettings) -> Iterator[Tensor]:
    """Each segment's token losses, from weights that have seen only the segments before it."""
    learner = copy.deepcopy(model).eval()
    learner.sparse_gradients = learner.fused and learner.device.type == "cpu"
    for stack in learner.stacks:
        stack.flatten_parameters()
    weights = [weight.requires_grad_() for weight in learner.parameters()]
    moments = [(torch.zeros_like(weight), torch.zeros_like(weight)) for weight in weights]
    state = None
    for step, segment in enumerate(segments, start=1):
        targets = segment.targets.to(model.device)
        with torch.enable_grad():
            features = learner(segment.inputs.to(model.device), state)
            losses, _ = learner.token_losses(features.head_input, targets)
            loss = learner.loss(features.head_input, targets, 1 / SEGMENT)
            gradients = torch.autograd.grad(loss, weights)
        yield losses
        rule = Rule(
            optimizer=OPTIMIZERS.index("adamw"),  # without momentum, it is RMSprop
            clip=math.inf,
            rate=settings.rate,
            beta1=0.0,
            beta2=_BETA2,
            epsilon=settings.epsilon,
            correction1=1.0,
            correction2=1 - _BETA2**step,
            average_share=0.0,
        )
        slots = [
            Slot(weight, gradient, mean, variance)
            for weight, gradient, (mean, variance) in zip(weights, gradients, moments, strict=True)
        ]
        update(slots, rule, learner.fused)
        if settings.decay and step % _DECAY_EVERY == 0:
            pull = 1 - (1 - settings.decay) ** _DECAY_EVERY
            for weight, trained in zip(weights, model.parameters(), strict=True):
                weight.detach().lerp_(trained.detach(), pull)
        state = [part.detach() for part in features.state]


def tune_dynamic(model: LanguageModel, validation: np.ndarray) -> DynamicSettings:
    """Walks the rate, then the decay, by factors while the loss on the start of `validation` falls."""

    @functools.cache
    def loss(settings: DynamicSettings) -> float:
        segments = unbroken_windows([validation[:_TUNING_TOKENS]], SEGMENT)
        total = sum(float(losses.sum()) for losses in dynamic_losses(model, segments, settings))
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
