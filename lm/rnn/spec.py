"""The types that a backend takes and returns. A backend owns no parameters and draws no random numbers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lm.rnn.definition import DefinedCell, Tensors


class Direction(NamedTuple):
    """One direction of one layer. h has `outputs` units: `hidden`, unless it is projected."""

    weight_ih: Tensor  # [gates * hidden, inputs]
    weight_hh: Tensor | None  # [gates * hidden, outputs]
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    h: Tensor  # [batch, outputs], the initial state
    c: Tensor | None  # [batch, (states - 1) * hidden], the other states side by side, if there are any
    # Zoneout keeps this share of the previous state: a mask for each step, row and unit, or a rate.
    keep_h: Tensor | float = 0.0
    keep_c: Tensor | float = 0.0
    weight_hr: Tensor | None = None  # [outputs, hidden], the projection
    vectors: Tensor | None = None  # [vectors, hidden]


class ModuleDirection(NamedTuple):
    """One direction of one layer whose cell is a one-step module. The fields after `step` are as in `Direction`."""

    step: Callable[[Tensor, Tensors], Tensors]
    h: Tensor
    c: Tensor | None
    keep_h: Tensor | float
    keep_c: Tensor | float


class Result(NamedTuple):
    output: Tensor  # [steps, batch, directions * outputs]
    h: list[Tensor]  # final states, one for each layer and direction
    c: list[Tensor]  # empty if the cell has only h


# Each layer is its forward direction, then its reverse direction if it has one.
Stack = Sequence[Sequence[Direction]]
# (cell, x [steps, batch, inputs], layers, lengths [batch] or None)
Backend = Callable[[DefinedCell, Tensor, Stack, Tensor | None], Result]


def side_by_side(states: Sequence[Tensor]) -> Tensor | None:
    """Concatenates the states after h into one tensor, as `Direction.c` holds them. Returns None if there are none."""
    if len(states) > 1:
        return torch.cat(list(states), dim=-1)
    return states[0] if states else None


def apart(c: Tensor | None, count: int) -> Tensors:
    """Undoes `side_by_side`."""
    if c is None:
        return ()
    return (c,) if count == 1 else c.chunk(count, dim=-1)
