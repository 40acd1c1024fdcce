"""Samples text from a model."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from lm.data.vocabulary import EOS_ID, UNK_ID
from lm.model import State
from lm.model.ensemble import Predictor
from lm.system.errors import UserError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    no_unk: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise UserError(f"the temperature is {self.temperature}; use a number of 0 or more")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"top-k is {self.top_k}; use 1 or more")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p is {self.top_p}; use a number above 0 and up to 1")

    def choose(self, log_p: Tensor, generator: torch.Generator) -> int:
        if self.no_unk:
            log_p = log_p.index_fill(0, torch.tensor([UNK_ID]), -math.inf)
        if self.temperature == 0:
            return int(log_p.argmax())
        log_p = log_p.double()
        words = None
        if self.top_k is not None or self.top_p < 1:
            count = min(self.top_k or len(log_p), len(log_p))
            log_p, words = log_p.topk(count)
        # The maximum is subtracted first, so that a tiny temperature cannot give infinity minus infinity.
        weights = ((log_p - log_p.max()) / self.temperature).exp()
        sums = weights.cumsum(0)
        if self.top_p < 1:
            last = int(torch.searchsorted(sums, self.top_p * sums[-1]))
            sums = sums[: last + 1]
        draw = torch.rand((), dtype=torch.float64, generator=generator) * sums[-1]
        index = min(int(torch.searchsorted(sums, draw, right=True)), len(sums) - 1)
        return index if words is None else int(words[index])


@torch.no_grad()
def next_word(model: Predictor, ids: Sequence[int], state: State | None) -> tuple[Tensor, State]:
    """Reads `ids`, and returns the log-probability of every next word."""
    inputs = torch.tensor(ids, device=model.device)[:, None]
    if len(inputs) > 1:
        state = model.read(inputs[:-1], state)
    log_probabilities, state = model.log_probabilities(model(inputs[-1:], state))
    return log_probabilities[0, 0].cpu(), state


def generate(
    model: Predictor, prompt: Sequence[int], count: int, sampling: Sampling, by_line: bool = False
) -> Iterator[int]:
    """Yields `count` ids. With `by_line`, each line starts from the initial state."""
    generator = torch.Generator()
    if sampling.seed is None:
        generator.seed()
    else:
        generator.manual_seed(sampling.seed % 2**64)
    ids = [EOS_ID, *prompt]
    state = None
    for _ in range(count):
        log_p, state = next_word(model, ids, state)
        word = sampling.choose(log_p, generator)
        yield word
        ids = [word]
        if by_line and word == EOS_ID:
            state = None
