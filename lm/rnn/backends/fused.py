"""Our C++ and CUDA kernels, as the operators `wordlm::rnn_forward` and `wordlm::rnn_backward`."""

from typing import Any

import torch
from torch import Tensor

from lm.kernels import scan as recurrence
from lm.kernels.abi import ACTIVATIONS, CELLS, precision_of
from lm.rnn.backends.stack import run_stack
from lm.rnn.spec import Cell, Direction, Result, Stack

_CALL_SCHEMA = (  # the fields of `recurrence.Call`
    "Tensor x, Tensor h, Tensor? c, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? lengths, Tensor? keep_h, Tensor? keep_c, float rate_h, float rate_c, int[] options"
)
_TENSORS = 10  # of those arguments; the first seven are differentiable
_DIFFERENTIABLE = 7

torch.library.define("wordlm::rnn_forward", f"({_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
torch.library.define(
    "wordlm::rnn_backward",
    "(Tensor d_output, Tensor d_h, Tensor d_c, Tensor gates, Tensor hs, Tensor cs, bool[] wanted, "
    f"{_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return recurrence.forward(recurrence.Call(*arguments))


def _backward(
    d_output: Tensor,
    d_h: Tensor,
    d_c: Tensor,
    gates: Tensor,
    hs: Tensor,
    cs: Tensor,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    return recurrence.backward(recurrence.Call(*arguments), d_output, d_h, d_c, gates, hs, cs, wanted)


@torch.library.register_fake("wordlm::rnn_forward")
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call = recurrence.Call(*arguments)
    return tuple(call.x.new_empty(shape) for shape in call.result_shapes())


@torch.library.register_fake("wordlm::rnn_backward")
def _backward_shapes(
    d_output: Tensor,
    d_h: Tensor,
    d_c: Tensor,
    gates: Tensor,
    hs: Tensor,
    cs: Tensor,
    wanted: list[bool],
    *arguments: Any,
) -> tuple[Tensor, ...]:
    call = recurrence.Call(*arguments)
    return tuple(call.x.new_empty(shape) for shape in call.gradient_shapes(wanted))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    gates, hs, cs = output[3:]
    ctx.save_for_backward(gates, hs, cs, *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save_for_backward(ctx, inputs, output)
    gates, hs, cs = output[3:]
    ctx.mark_non_differentiable(gates, hs, cs)


def _differentiate(ctx: Any, *upstream: Tensor | None, direct: bool = False) -> tuple[Tensor | None, ...]:
    gates, hs, cs, *tensors = ctx.saved_tensors
    call = recurrence.Call(*tensors, *ctx.settings)
    d_output, d_h, d_c = [
        call.x.new_zeros(shape) if gradient is None else gradient
        for gradient, shape in zip(upstream[:3], call.result_shapes(), strict=False)
    ]
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    backward = _backward if direct else torch.ops.wordlm.rnn_backward
    gradients = backward(d_output, d_h, d_c, gates, hs, cs, wanted, *call)
    results: list[Tensor | None] = [None] * len(call)
    for index, gradient in enumerate(gradients):
        if wanted[index]:
            results[index] = gradient
    return tuple(results)


def _refuse_second_derivative(ctx: Any, *upstream: Tensor) -> None:
    raise RuntimeError("the fused backend has no second derivatives; use backend=unrolled")


torch.library.impl("wordlm::rnn_forward", ("cpu", "cuda"), _forward)
torch.library.impl("wordlm::rnn_backward", ("cpu", "cuda"), _backward)
torch.library.register_autograd("wordlm::rnn_forward", _differentiate, setup_context=_set_up_context)
torch.library.register_autograd("wordlm::rnn_backward", _refuse_second_derivative)


class _Direct(torch.autograd.Function):
    """The same two kernels without the dispatcher, whose trips through Python show in a small step."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _save_for_backward(ctx, arguments, results)
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        # Only the operator can refuse a second derivative.
        return _differentiate(ctx, *upstream, direct=not torch.is_grad_enabled())


def _dispatch(call: recurrence.Call) -> tuple[Tensor, ...]:
    # Tracers and profilers must see the operator.
    x = call.x
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch.autograd._profiler_enabled():
        return torch.ops.wordlm.rnn_forward(*call)
    if torch.is_grad_enabled():
        return _Direct.apply(*call)
    return recurrence.forward(call, inference=True)


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def _mask_and_rate(keep: Tensor | float, dtype: torch.dtype) -> tuple[Tensor | None, float]:
    if isinstance(keep, Tensor):
        return _cast(keep, dtype), 0.0
    return None, float(keep)


def scan(
    cell: Cell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    weight_dtype = direction.weight_hh.dtype
    # Half precision applies to the products' operands alone. State and sums are float32.
    dtype = torch.float64 if weight_dtype == torch.float64 else torch.float32
    output, h, c, *_ = _dispatch(_operator_call(cell, x, direction, lengths, reverse, dtype))
    if weight_dtype != dtype:
        output = output.to(weight_dtype)
        h = h.to(weight_dtype)
        c = c.to(weight_dtype)
    if direction.c is None:
        return output, h, None
    return output, h, c


def _operator_call(
    cell: Cell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool, dtype: torch.dtype
) -> recurrence.Call:
    """The operator's arguments, with every real tensor as `dtype`."""
    keep_h, rate_h = _mask_and_rate(direction.keep_h, dtype)
    keep_c, rate_c = _mask_and_rate(direction.keep_c, dtype)
    return recurrence.Call(
        x=_cast(x, dtype),
        h=_cast(direction.h, dtype),
        c=None if direction.c is None else _cast(direction.c, dtype),
        weight_ih=_cast(direction.weight_ih, dtype),
        weight_hh=_cast(direction.weight_hh, dtype),
        bias_ih=None if direction.bias_ih is None else _cast(direction.bias_ih, dtype),
        bias_hh=None if direction.bias_hh is None else _cast(direction.bias_hh, dtype),
        lengths=lengths,
        keep_h=keep_h,
        keep_c=keep_c,
        rate_h=rate_h,
        rate_c=rate_c,
        options=[
            precision_of(direction.weight_hh),
            CELLS.index(cell.kind),
            ACTIVATIONS.index(cell.gate_activation),
            ACTIVATIONS.index(cell.cell_activation),
            int(reverse),
        ],
    )


def run(cell: Cell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    return run_stack(scan, cell, x, layers, lengths)
