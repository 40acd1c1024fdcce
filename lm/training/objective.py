"""The loss that training minimises."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lm.data.batches import Window
from lm.kernels import recording
from lm.model import LanguageModel, State
from lm.model.network import carried
from lm.ops.penalties import mean_square, mean_square_change
from lm.ops.sampling import Sampler
from lm.training.config import LossSettings

WordsHook = Callable[[Tensor], None]


class Objective(nn.Module):
    """Computes a window's loss with the recipe's penalties. It holds no parameters of its own."""

    def __init__(self, recipe: LossSettings, counts: np.ndarray) -> None:
        super().__init__()
        self.recipe = recipe
        words = recipe.output_words(len(counts))
        self.sampler = Sampler(torch.from_numpy(counts), words) if words < len(counts) else None

    def forward(
        self, model: LanguageModel, window: Window, state: State, before_reading: WordsHook | None = None
    ) -> tuple[Tensor, Tensor, State]:
        """Returns the value to differentiate, the mean loss per token, and the state to carry on.

        With a sampled softmax, `before_reading` is called with the words whose rows are about to be read.
        """

        def announce(words: Tensor) -> None:
            if before_reading is not None and self.sampler is not None:
                recording.perform(functools.partial(before_reading, words))

        recipe = self.recipe
        shares = _shares_of(window, recipe)
        targets = window.targets
        places = None if window.counts is None else window.counts.places
        if places is not None and not len(places):  # The other processes have all the lines of this batch.
            places = places.new_zeros(1)
            targets = torch.zeros_like(targets)
            shares = shares._replace(scale=0.0)
        announce(window.inputs)
        features = model(window.inputs, state)
        candidates = None if self.sampler is None else self.sampler()
        if candidates is not None:
            announce(targets if places is None else targets.flatten()[places])
            announce(candidates.words)
        objective, final = model.loss(features, targets, shares.scale, candidates, recipe.adversarial, places)
        loss = objective.detach() / shares.weight
        if recipe.activation_penalty:
            penalty = _activation_penalty(features.dropped.float(), window)
            objective = objective + shares.weight * recipe.activation_penalty * penalty
        if recipe.temporal_penalty:
            penalty = _temporal_penalty(features.raw.float(), window)
            objective = objective + shares.weight * recipe.temporal_penalty * penalty
        return objective, loss, carried(final, state)


class _Shares(NamedTuple):
    scale: float  # The value to differentiate is `scale` times the summed loss.
    weight: float  # It also equals `weight` times the mean loss.


def _shares_of(window: Window, recipe: LossSettings) -> _Shares:
    """Returns the factors that scale a window's loss.

    In batches of lines every scored token has the same weight, so a batch of long lines weighs more than one of short
    lines.
    """
    steps, batch = window.inputs.shape
    counts = window.counts
    if counts is None:
        weight = steps if recipe.loss == "sum_over_time" else 1
        return _Shares(weight / (steps * batch), weight)
    divisor = counts.batch_size if recipe.loss == "sum_over_time" else counts.usual_counted
    return _Shares(counts.processes / divisor, counts.counted / divisor)


def _activation_penalty(x: Tensor, window: Window) -> Tensor:
    counts = window.counts
    if counts is None or counts.real is None:
        return mean_square(x)
    return mean_square(x * counts.real[..., None]) * (counts.real.numel() * counts.processes / counts.tokens)


def _temporal_penalty(x: Tensor, window: Window) -> Tensor:
    counts = window.counts
    if counts is None or counts.real is None:
        return mean_square_change(x)
    changes = (x[1:] - x[:-1]) * counts.real[1:, :, None]
    return changes.square().sum() * (counts.processes / (max(counts.tokens - counts.lines, 1) * x.shape[2]))
