"""The loss that training minimises."""

import numpy as np
import torch
from torch import Tensor, nn

from lm.data.batches import Window
from lm.model import LanguageModel, State
from lm.model.network import carried
from lm.ops.penalties import mean_square, mean_square_change
from lm.ops.sampling import Sampler
from lm.training.config import LossSettings


class Objective(nn.Module):
    """Computes a window's loss with the recipe's penalties. It holds no parameters of its own."""

    def __init__(self, recipe: LossSettings, counts: np.ndarray) -> None:
        super().__init__()
        self.recipe = recipe
        words = recipe.output_words(len(counts))
        self.sampler = Sampler(torch.from_numpy(counts), words) if words < len(counts) else None

    def forward(self, model: LanguageModel, window: Window, state: State) -> tuple[Tensor, Tensor, State]:
        """Returns the value to differentiate, the mean loss per token, and the state to carry on."""
        recipe = self.recipe
        steps, batch = window.inputs.shape
        features = model(window.inputs, state)
        weight = steps if recipe.loss == "sum_over_time" else 1
        scale = weight / (steps * batch)
        candidates = None if self.sampler is None else self.sampler()
        objective, final = model.loss(features, window.targets, scale, candidates, recipe.adversarial)
        loss = objective.detach() / weight
        if recipe.activation_penalty:
            objective = objective + weight * recipe.activation_penalty * mean_square(features.dropped.float())
        if recipe.temporal_penalty:
            objective = objective + weight * recipe.temporal_penalty * mean_square_change(features.raw.float())
        return objective, loss, carried(final, state)
