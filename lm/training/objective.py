"""The loss that training minimises."""

import functools
from collections.abc import Callable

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
        steps, batch = window.inputs.shape
        announce(window.inputs)
        features = model(window.inputs, state)
        weight = steps if recipe.loss == "sum_over_time" else 1
        scale = weight / (steps * batch)
        candidates = None if self.sampler is None else self.sampler()
        if candidates is not None:
            announce(window.targets)
            announce(candidates.words)
        objective, final = model.loss(features, window.targets, scale, candidates, recipe.adversarial)
        loss = objective.detach() / weight
        if recipe.activation_penalty:
            objective = objective + weight * recipe.activation_penalty * mean_square(features.dropped.float())
        if recipe.temporal_penalty:
            objective = objective + weight * recipe.temporal_penalty * mean_square_change(features.raw.float())
        return objective, loss, carried(final, state)
