"""The activations that the LSTM and the GRU can be given."""

from collections.abc import Callable

import torch
from torch import Tensor


def hard_sigmoid(x: Tensor) -> Tensor:
    """Returns (x + 3) / 6, limited to the range 0 to 1.

    Uses `where` and not `clamp`, so that a value on a bound has no gradient in any version of torch.
    """
    y = (x + 3) / 6
    return torch.where(y <= 0, 0.0, torch.where(y >= 1, 1.0, y))


ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "hard_sigmoid": hard_sigmoid,
}
USUAL = ("sigmoid", "tanh")  # for the gates, and for the candidate and c
