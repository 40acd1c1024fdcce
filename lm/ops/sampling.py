"""The words that a sampled softmax compares each target with."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Candidates(NamedTuple):
    words: Tensor  # [count], ascending and distinct
    log_chances: Tensor  # [count], the log of each word's chance of being drawn


def inclusion_chances(counts: Tensor, count: int) -> Tensor:
    """Returns each word's chance of being drawn: proportional to its count, capped at 1, and adding up to `count`."""
    weights = counts.double().clamp(min=1)
    ordered = weights.sort(descending=True).values
    # With the first k words certain, the others share what is left.
    draws_left = count - torch.arange(len(ordered))
    weight_left = ordered.flip(0).cumsum(0).flip(0)
    scales = draws_left / weight_left
    first_uncapped = int((ordered * scales <= 1).nonzero()[0])
    return (weights * scales[first_uncapped]).clamp(max=1)


class Sampler(nn.Module):
    """Draws exactly `count` distinct words, by systematic sampling.

    The words' chances are laid end to end and a comb with teeth 1 apart is dropped on them. Each
    word has its exact chance, the set's size never changes (so a step can be a CUDA graph), and a
    draw costs `count` binary searches however large the vocabulary.
    """

    edges: Tensor
    teeth: Tensor
    log_chances: Tensor
    _UNIT = 1 << 32  # chances are integers, so that rounding can never draw a word twice

    def __init__(self, counts: Tensor, count: int) -> None:
        super().__init__()
        chances = inclusion_chances(counts, count)
        widths = (chances * self._UNIT).ceil().long()
        self.register_buffer("edges", widths.cumsum(0), persistent=False)
        self.register_buffer("teeth", torch.arange(count) * self._UNIT, persistent=False)
        self.register_buffer("log_chances", chances.log().float(), persistent=False)

    def forward(self) -> Candidates:
        offset = torch.randint(self._UNIT, (), device=self.edges.device)
        words = torch.searchsorted(self.edges, self.teeth + offset, right=True)
        return Candidates(words, self.log_chances[words])
