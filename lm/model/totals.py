"""The loss of a validation or a test, summed window by window."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.data.batches import PADDING, Window
from lm.data.vocabulary import UNK_ID
from lm.model import Features, State
from lm.model.ensemble import Predictor
from lm.model.perplexity import known_perplexity, perplexity


class Sums(NamedTuple):
    loss: float
    tokens: float
    unknown_loss: float  # of the targets that are <unk>
    unknown: float
    correct: float  # how many answers were the model's top prediction
    answers: float

    @property
    def ppl(self) -> float:
        return perplexity(self.loss, self.tokens)

    @property
    def known_ppl(self) -> float | None:
        return known_perplexity(self.loss, self.tokens, self.unknown_loss, self.unknown)

    @property
    def accuracy(self) -> float | None:
        return self.correct / self.answers if self.answers else None

    def figures(self, text: str) -> dict[str, float]:
        """Returns the perplexity and any accuracy, under the names that results.json has for this text."""
        return {f"{text}_ppl": self.ppl} | ({} if self.accuracy is None else {f"{text}_accuracy": self.accuracy})


class LossTotal:
    """Sums a model's loss over a split's windows. It carries the model's state from one window to the next."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.sums = torch.zeros(len(Sums._fields), dtype=torch.float64, device=device)
        self._state: State | None = None

    @torch.no_grad()
    def read(self, model: Predictor, window: Window) -> Tensor:
        """Adds the window to the sums, and returns the loss of each target that is not padding."""
        if window.inputs.numel() == 0:  # There are more processes than streams.
            return self.sums.new_zeros(0)
        window = window.to(model.device)
        real = window.targets != PADDING if window.padded else None
        with torch.autocast(model.device.type, enabled=False):
            features = model(window.inputs, None if window.starts_afresh else self._state)
            # A very long line can have a window without any answer, which only advances the state.
            if real is not None and window.has_answers and not real.any():
                self._state = model.token_scores(features, window.inputs)[1]
                return self.sums.new_zeros(0)
            losses, self._state = model.token_scores(features, window.targets, real)
            correct = _correct_in(model, features, window.targets) if window.has_answers else 0
        losses = losses.flatten() if real is None else losses[real]
        is_unknown = (window.targets.flatten() if real is None else window.targets[real]) == UNK_ID
        added: list[Tensor | int] = [
            losses.sum(dtype=torch.float64),
            len(losses),
            losses.where(is_unknown, 0).sum(dtype=torch.float64),
            is_unknown.sum(),
            correct,
            len(losses) if window.has_answers else 0,
        ]
        for place, value in enumerate(added):
            self.sums[place] += value
        return losses


def _correct_in(model: Predictor, features: Features, targets: Tensor) -> Tensor:
    """Counts the targets that are the model's top prediction. A target of <unk> never counts as correct."""
    likeliest = torch.cat([part.argmax(-1) for part in model.predictions(features)])
    return ((likeliest == targets) & (targets != UNK_ID)).sum()


def total_of(model: Predictor, windows: Iterable[Window]) -> Tensor:
    """Runs the model over the windows, and returns the fields of `Sums` as one tensor."""
    total = LossTotal(model.device)
    for window in windows:
        total.read(model, window)
    return total.sums


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Puts the model in evaluation mode within the block, and then restores each submodule's previous mode."""
    modes = {part: part.training for part in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
