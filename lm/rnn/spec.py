"""What a backend is given. A backend owns no parameters and draws no random numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor


class Cell(NamedTuple):
    kind: str
    gate_activation: str = "sigmoid"
    cell_activation: str = "tanh"


class Direction(NamedTuple):
    """One direction of one layer."""

    weight_ih: Tensor  # [gates * hidden, inputs]
    weight_hh: Tensor  # [gates * hidden, hidden]
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    h: Tensor  # [batch, hidden], the initial state
    c: Tensor | None  # None for a GRU
    # Zoneout keeps this share of the previous state: a [steps, batch, hidden] mask, or a rate.
    keep_h: Tensor | float = 0.0
    keep_c: Tensor | float = 0.0


class Result(NamedTuple):
    output: Tensor  # [steps, batch, directions * hidden]
    h: list[Tensor]  # final states, [batch, hidden] for each layer and direction
    c: list[Tensor]  # empty for a GRU


# Each layer is its forward direction, then its reverse direction if it has one.
Stack = Sequence[Sequence[Direction]]
# (cell, x [steps, batch, inputs], layers, lengths [batch] or None)
Backend = Callable[[Cell, Tensor, Stack, Tensor | None], Result]
