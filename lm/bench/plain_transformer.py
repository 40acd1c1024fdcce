"""The baseline for attention: the same network and the same sampled loss, in PyTorch's own operations."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model import LanguageModel
from lm.ops.sampling import Sampler
from lm.training.config import Recipe


def is_transformer(recipe: Recipe) -> bool:
    return set(recipe.layer_names) == {"attention"} and recipe.head == "softmax" and not recipe.shortcut


class PlainTransformer(nn.Module):
    """Takes the blocks of `backend=unrolled`, which call none of our kernels, and has ordinary dropout."""

    def __init__(self, recipe: Recipe, counts: np.ndarray) -> None:
        super().__init__()
        self.recipe = recipe
        self.network = LanguageModel(recipe, len(counts), "unrolled")
        words = recipe.output_words(len(counts))
        self.sampler = Sampler(torch.from_numpy(counts), words) if words < len(counts) else None

    def initial_state(self) -> list[Tensor]:
        return self.network.initial_state(self.recipe.batch_size)

    def forward(self, ids: Tensor, targets: Tensor, state: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """Returns the summed loss and the next state."""
        network, recipe = self.network, self.recipe
        x = network.input_norm(network.embedding(ids))
        if recipe.word_dropout:
            x = x * F.dropout(x.new_ones(network.vocab_size, 1), recipe.word_dropout)[ids]
        x = F.dropout(x, recipe.rate("input"))
        parts = len(state) // len(network.blocks)
        next_state: list[Tensor] = []
        for index, block in enumerate(network.blocks):
            x, own = block(x, tuple(state[index * parts : (index + 1) * parts]), self._drop_hidden)
            next_state += own
        x = F.dropout(network.output_norm(x), recipe.rate("output"))
        if network.projection is not None:
            x = network.projection(x)
        return self._loss(x.flatten(0, 1), targets.flatten()), next_state

    def _drop_hidden(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.recipe.rate("hidden"))

    def _loss(self, x: Tensor, targets: Tensor) -> Tensor:
        weight, bias = self.network.head.weight, self.network.head.bias
        assert isinstance(weight, Tensor) and isinstance(bias, Tensor)
        if self.sampler is None:
            return F.cross_entropy(F.linear(x, weight, bias), targets, reduction="sum")
        words, log_chances = self.sampler()
        others = F.linear(x, weight[words], bias[words] - log_chances)
        others = others.masked_fill(words == targets[:, None], -torch.inf)
        rows = weight[targets]
        margins = self.recipe.adversarial * rows.detach().norm(dim=1) * x.norm(dim=1)
        own = (x * rows).sum(1) + bias[targets] - margins
        return F.cross_entropy(torch.cat([own[:, None], others], dim=1), torch.zeros_like(targets), reduction="sum")
