"""Runs the cell step by step in plain tensor operations. This is the specification of the other backends."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.rnn.backends.stack import run_stack
from lm.rnn.definition import AnyCell, DefinedCell, ModuleCell, Tensors
from lm.rnn.spec import Direction, ModuleDirection, Result, Stack, apart, side_by_side

Scanned = tuple[Tensor, Tensor, Tensor | None]  # the output, the final h and the other final states


def zoneout(keep: Tensor | float, t: int, before: Tensor, after: Tensor) -> Tensor:
    if isinstance(keep, Tensor):
        return keep[t] * before + (1 - keep[t]) * after
    if keep == 0:
        return after
    return keep * before + (1 - keep) * after


def _without_padding(x: Tensor, lengths: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns x with its padding zeroed, and a mask [steps, batch, 1] of the real steps (None without `lengths`).

    The padding is zeroed because it may hold anything, NaN included.
    """
    if lengths is None:
        return x, None
    live = (torch.arange(x.shape[0], device=x.device)[:, None] < lengths.to(x.device))[..., None]
    return torch.where(live, x, 0), live


def _loop(
    cell: AnyCell,
    step: Callable[[int, Tensors], Tensors],
    steps: int,
    direction: Direction | ModuleDirection,
    live: Tensor | None,
    reverse: bool,
) -> Scanned:
    state = (direction.h, *apart(direction.c, cell.states - 1))
    keeps = [direction.keep_h] + [direction.keep_c] * (cell.states - 1)
    outputs = []
    order = range(steps)
    for t in reversed(order) if reverse else order:
        fresh = step(t, state)
        new = [zoneout(keep, t, before, after) for keep, before, after in zip(keeps, state, fresh, strict=True)]
        if live is None:
            outputs.append(new[0])
        else:
            outputs.append(torch.where(live[t], new[0], 0))
            new = [torch.where(live[t], after, before) for before, after in zip(state, new, strict=True)]
        state = tuple(new)
    if reverse:
        outputs.reverse()
    return torch.stack(outputs), state[0], side_by_side(state[1:])


def scan(cell: DefinedCell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool) -> Scanned:
    x, live = _without_padding(x, lengths)
    v: Tensors = ()
    if direction.vectors is not None:
        v = direction.vectors[:, None].expand(-1, x.shape[1], -1).unbind()
    from_x = F.linear(x, direction.weight_ih, direction.bias_ih).unbind()

    def step(t: int, state: Tensors) -> Tensors:
        r: Tensors = ()
        if direction.weight_hh is not None:
            r = F.linear(state[0], direction.weight_hh, direction.bias_hh).chunk(cell.gates, dim=1)
        arguments = [from_x[t].chunk(cell.gates, dim=1), r, state, v]
        if live is not None:  # whatever the cell makes of padding, it must not reach a gradient
            arguments = [tuple(torch.where(live[t], part, 0) for part in group) for group in arguments]
        h, *others = cell(*arguments)
        if direction.weight_hr is not None:
            h = F.linear(h if live is None else torch.where(live[t], h, 0), direction.weight_hr)
        return h, *others

    return _loop(cell, step, len(from_x), direction, live, reverse)


def scan_module(
    cell: ModuleCell, x: Tensor, direction: ModuleDirection, lengths: Tensor | None, reverse: bool
) -> Scanned:
    x, live = _without_padding(x, lengths)
    inputs = x.unbind()
    return _loop(cell, lambda t, state: direction.step(inputs[t], state), len(inputs), direction, live, reverse)


def run(cell: DefinedCell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    return run_stack(scan, cell, x, layers, lengths)


def run_modules(
    cell: ModuleCell, x: Tensor, layers: Sequence[Sequence[ModuleDirection]], lengths: Tensor | None
) -> Result:
    return run_stack(scan_module, cell, x, layers, lengths)
