"""Perplexity: exp of the mean negative log-likelihood over every token, summed in float64."""

import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from lm.data.batches import PADDING, Window
from lm.model import State
from lm.model.ensemble import Predictor

Reading = tuple[Window, Tensor, Tensor]  # a window, its losses, and the head's inputs


def perplexity(total_loss: float, tokens: float) -> float:
    """Returns exp of the mean loss, or infinity if that mean is NaN or too large to exponentiate."""
    mean = total_loss / tokens
    return math.exp(mean) if mean < 700 else math.inf


@torch.no_grad()
def read_window(model: Predictor, window: Window, state: State | None) -> tuple[Tensor, Tensor, State]:
    """Returns the losses of a window's real tokens, the head's inputs for them, and the next state."""
    with torch.autocast(model.device.type, enabled=False):
        features = model(window.inputs.to(model.device), state)
        targets = window.targets.to(model.device)
        real = targets != PADDING if window.padded else None
        losses, state = model.token_scores(features, targets, real)
        if real is None:
            return losses.flatten(), features.head_input.flatten(0, 1), state
        return losses[real], features.head_input[real], state


def read_windows(model: Predictor, windows: Iterable[Window]) -> Iterator[Reading]:
    """Yields each window with its losses and the head's inputs, carrying the state from one window to the next."""
    state = None
    for window in windows:
        losses, head_input, state = read_window(model, window, state)
        yield window, losses, head_input


def known_perplexity(total_loss: float, tokens: float, unknown_loss: float, unknown: float) -> float | None:
    """Returns the perplexity of the targets that are not <unk>, or None if there are no such targets."""
    return perplexity(total_loss - unknown_loss, tokens - unknown) if tokens > unknown else None
