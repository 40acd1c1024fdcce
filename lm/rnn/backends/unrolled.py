"""One cell a step in plain tensor operations: the specification of the other backends."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.rnn.backends.stack import run_stack
from lm.rnn.spec import Cell, Direction, Result, Stack


def hard_sigmoid(x: Tensor) -> Tensor:
    return F.hardtanh((x + 3) / 6, 0.0, 1.0)


FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "relu": torch.relu,
    "hard_sigmoid": hard_sigmoid,
}


def step(cell: Cell, from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor | None) -> tuple[Tensor, Tensor | None]:
    gate = FUNCTIONS[cell.gate_activation]
    squash = FUNCTIONS[cell.cell_activation]
    if c is not None:
        i, f, g, o = (from_x + from_h).chunk(4, dim=1)
        c = gate(f) * c + gate(i) * squash(g)
        return gate(o) * squash(c), c
    x_r, x_z, x_n = from_x.chunk(3, dim=1)
    h_r, h_z, h_n = from_h.chunk(3, dim=1)
    z = gate(x_z + h_z)
    n = squash(x_n + gate(x_r + h_r) * h_n)
    return (1 - z) * n + z * h, None


def zoneout(keep: Tensor | float, t: int, before: Tensor, after: Tensor) -> Tensor:
    if isinstance(keep, Tensor):
        return keep[t] * before + (1 - keep[t]) * after
    if keep == 0:
        return after
    return keep * before + (1 - keep) * after


def scan(
    cell: Cell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    steps = x.shape[0]
    live = None
    if lengths is not None:
        live = (torch.arange(steps, device=x.device)[:, None] < lengths.to(x.device))[..., None]
        x = torch.where(live, x, 0)  # padding may hold anything, NaN included
    from_x = F.linear(x, direction.weight_ih, direction.bias_ih).unbind()
    h = direction.h
    c = direction.c
    outputs = []
    order = range(steps - 1, -1, -1) if reverse else range(steps)
    for t in order:
        new_h, new_c = step(cell, from_x[t], F.linear(h, direction.weight_hh, direction.bias_hh), h, c)
        new_h = zoneout(direction.keep_h, t, h, new_h)
        h = new_h if live is None else torch.where(live[t], new_h, h)
        if c is not None and new_c is not None:
            new_c = zoneout(direction.keep_c, t, c, new_c)
            c = new_c if live is None else torch.where(live[t], new_c, c)
        outputs.append(h if live is None else torch.where(live[t], h, 0))
    if reverse:
        outputs.reverse()
    return torch.stack(outputs), h, c


def run(cell: Cell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    return run_stack(scan, cell, x, layers, lengths)
