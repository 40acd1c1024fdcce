"""Our C++ and CUDA time loops, around code that is generated from the cell's equations."""

import torch
from torch import Tensor

from lm.kernels import watching
from lm.kernels.abi import precision_of
from lm.kernels.scan import Call
from lm.rnn.backends import loop_choice, unrolled
from lm.rnn.backends.stack import run_stack
from lm.rnn.definition import AnyCell, DefinedCell, define_cell
from lm.rnn.operators import run_kernel
from lm.rnn.spec import Direction, Result, Stack

_PASS_ON = define_cell(gates=1, recurrent=False)(lambda x, r, state, v: x)


def check(cell: AnyCell, zoneout: bool) -> None:
    if not isinstance(cell, DefinedCell):
        raise ValueError(f"the fused backend cannot run {cell.name}, a one-step module; use backend=unrolled")


def scan(cell: DefinedCell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool) -> unrolled.Scanned:
    if watching.is_transformed():
        return unrolled.scan(cell, x, direction, lengths, reverse)
    if direction.weight_hr is not None and not cell.recurrent:
        return _scan_then_project(cell, x, direction, direction.weight_hr, lengths, reverse)
    weight_dtype = direction.weight_ih.dtype
    # Half precision applies to the products' operands alone. State and sums are float32.
    dtype = torch.float64 if weight_dtype == torch.float64 else torch.float32
    call = _kernel_call(x, direction, lengths, reverse, dtype)
    if x.is_cuda:
        loop_choice.choose_time_loop(cell, call)
    output, h, c = run_kernel(cell.json, call)
    if weight_dtype != dtype:
        output = output.to(weight_dtype)
        h = h.to(weight_dtype)
        c = c.to(weight_dtype)
    if direction.c is None:
        return output, h, None
    return output, h, c


def _scan_then_project(
    cell: DefinedCell, x: Tensor, direction: Direction, weight_hr: Tensor, lengths: Tensor | None, reverse: bool
) -> unrolled.Scanned:
    """Runs a cell that has no recurrent matrix, and then projects its output.

    Nothing in the time loop reads the projected h, so the projection is one product after the loop, run as a layer of
    its own.
    """
    unread_h = direction.h.new_zeros(direction.h.shape[0], weight_hr.shape[1])
    unprojected, _, c = scan(cell, x, direction._replace(h=unread_h, keep_h=0.0, weight_hr=None), lengths, reverse)
    projection = Direction(weight_hr, None, None, None, h=direction.h, c=None, keep_h=direction.keep_h)
    output, h, _ = scan(_PASS_ON, unprojected, projection, lengths, reverse)
    return output, h, c


def _kernel_call(x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool, dtype: torch.dtype) -> Call:
    """Returns the kernels' arguments, with every floating-point tensor cast to `dtype`."""
    keep_h, rate_h = _mask_and_rate(direction.keep_h, dtype)
    keep_c, rate_c = _mask_and_rate(direction.keep_c, dtype)
    return Call(
        x=_cast(x, dtype),
        h=_cast(direction.h, dtype),
        c=_cast_if_given(direction.c, dtype),
        weight_ih=_cast(direction.weight_ih, dtype),
        weight_hh=_cast_if_given(direction.weight_hh, dtype),
        weight_hr=_cast_if_given(direction.weight_hr, dtype),
        bias_ih=_cast_if_given(direction.bias_ih, dtype),
        bias_hh=_cast_if_given(direction.bias_hh, dtype),
        vectors=_cast_if_given(direction.vectors, dtype),
        lengths=lengths,
        keep_h=keep_h,
        keep_c=keep_c,
        rate_h=rate_h,
        rate_c=rate_c,
        precision=precision_of(direction.weight_ih),
        reverse=reverse,
    )


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _cast_if_given(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    return None if tensor is None else _cast(tensor, dtype)


def _mask_and_rate(keep: Tensor | float, dtype: torch.dtype) -> tuple[Tensor | None, float]:
    if isinstance(keep, Tensor):
        return _cast(keep, dtype), 0.0
    return None, float(keep)


def run(cell: DefinedCell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    return run_stack(scan, cell, x, layers, lengths)
