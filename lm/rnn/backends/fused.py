"""Our C++ and CUDA kernels, as the operators `wordlm::rnn_forward` and `wordlm::rnn_backward`."""

from typing import Any

import torch
from torch import Tensor

from lm.kernels import recurrence
from lm.kernels.abi import ACTIVATIONS, CELLS, precision_of
from lm.rnn.backends.stack import run_stack
from lm.rnn.spec import Cell, Direction, Result, Stack

_SHARED = (
    "Tensor x, Tensor h, Tensor? c, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? lengths, Tensor? keep_h, Tensor? keep_c, float rate_h, float rate_c, int[] options"
)
_TENSORS = 10  # of those arguments; the first seven are differentiable
_DIFFERENTIABLE = 7

torch.library.define("wordlm::rnn_forward", f"({_SHARED}) -> ({', '.join(['Tensor'] * 6)})")
torch.library.define(
    "wordlm::rnn_backward",
    "(Tensor d_output, Tensor d_h, Tensor d_c, Tensor gates, Tensor hs, Tensor cs, bool[] wanted, "
    f"{_SHARED}) -> ({', '.join(['Tensor'] * _DIFFERENTIABLE)})",
)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    return recurrence.forward(recurrence.Call(*arguments))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return recurrence.backward(recurrence.Call(*arguments[7:]), *arguments[:7])


@torch.library.register_fake("wordlm::rnn_forward")
def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call = recurrence.Call(*arguments)
    return tuple(call.x.new_empty(shape) for shape in call.result_shapes())


@torch.library.register_fake("wordlm::rnn_backward")
def _backward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    call = recurrence.Call(*arguments[7:])
    return tuple(call.x.new_empty(shape) for shape in call.gradient_shapes(arguments[6]))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output[3:], *inputs[:_TENSORS])
    ctx.settings = inputs[_TENSORS:]
    ctx.set_materialize_grads(False)


def _set_up(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[3:])


def _differentiate(ctx: Any, *upstream: Tensor | None, direct: bool = False) -> tuple[Tensor | None, ...]:
    gates, hs, cs, *tensors = ctx.saved_tensors
    call = recurrence.Call(*tensors, *ctx.settings)
    given = [call.x.new_zeros(s) if d is None else d for d, s in zip(upstream[:3], call.result_shapes(), strict=False)]
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    gradients = (_backward if direct else torch.ops.wordlm.rnn_backward)(*given, gates, hs, cs, wanted, *call)
    kept = [gradient if want else None for gradient, want in zip(gradients, wanted, strict=True)]
    return *kept, *[None] * (len(call) - _DIFFERENTIABLE)


def _refuse_second_derivative(ctx: Any, *upstream: Tensor) -> None:
    raise RuntimeError("the fused backend has no second derivatives; use backend=unrolled")


torch.library.impl("wordlm::rnn_forward", ("cpu", "cuda"), _forward)
torch.library.impl("wordlm::rnn_backward", ("cpu", "cuda"), _backward)
torch.library.register_autograd("wordlm::rnn_forward", _differentiate, setup_context=_set_up)
torch.library.register_autograd("wordlm::rnn_backward", _refuse_second_derivative)


class _Direct(torch.autograd.Function):
    """The same two kernels without the dispatcher, whose trips through Python show in a small step."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _save(ctx, arguments, results)
        return results[:3]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        # Only the operator can refuse a second derivative.
        return _differentiate(ctx, *upstream, direct=not torch.is_grad_enabled())


def _dispatch(x: Any, *rest: Any) -> tuple[Tensor, ...]:
    # Tracers and profilers must see the operator.
    if torch.compiler.is_compiling() or type(x) is not Tensor or x.is_meta or torch.autograd._profiler_enabled():
        return torch.ops.wordlm.rnn_forward(x, *rest)
    if torch.is_grad_enabled():
        return _Direct.apply(x, *rest)
    return recurrence.forward(recurrence.Call(x, *rest), inference=True)


def scan(
    cell: Cell, x: Tensor, direction: Direction, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    d = direction
    # Half precision applies to the products' operands alone. State and sums are float32.
    real = torch.float64 if d.weight_hh.dtype == torch.float64 else torch.float32

    def widen(value: Tensor | float | None) -> Tensor | None:
        return None if not isinstance(value, Tensor) else value if value.dtype == real else value.to(real)

    options = [
        precision_of(d.weight_hh),
        CELLS.index(cell.kind),
        ACTIVATIONS.index(cell.gate_activation),
        ACTIVATIONS.index(cell.cell_activation),
        int(reverse),
    ]
    output, h, c, *_ = _dispatch(
        *[widen(t) for t in (x, d.h, d.c, d.weight_ih, d.weight_hh, d.bias_ih, d.bias_hh)],
        lengths,
        widen(d.keep_h),
        widen(d.keep_c),
        *[0.0 if isinstance(keep, Tensor) else float(keep) for keep in (d.keep_h, d.keep_c)],
        options,
    )
    if d.weight_hh.dtype != real:
        output, h, c = (t.to(d.weight_hh.dtype) for t in (output, h, c))
    return output, h, None if d.c is None else c


def run(cell: Cell, x: Tensor, layers: Stack, lengths: Tensor | None) -> Result:
    return run_stack(scan, cell, x, layers, lengths)
