"""The kernels as the operators `wordlm::scan_forward` and `wordlm::scan_backward`, with their derivatives.

An operator's first argument is its cell's equations as JSON, so a captured graph needs nothing else.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from lm.kernels import scan, watching
from lm.kernels.scan import DIFFERENTIABLE, TENSORS, Call
from lm.rnn.backends import unrolled
from lm.rnn.definition import cell_from_json, kernel_of
from lm.rnn.spec import Direction

_CALL_SCHEMA = (  # the fields of `Call`
    "Tensor x, Tensor h, Tensor? c, Tensor weight_ih, Tensor? weight_hh, Tensor? weight_hr, Tensor? bias_ih, "
    "Tensor? bias_hh, Tensor? vectors, Tensor? lengths, Tensor? keep_h, Tensor? keep_c, float rate_h, float rate_c, "
    "int precision, bool reverse"
)
_DIFFERENTIABLE_RESULTS = 3  # output, h and c; the rest are for the backward pass
_RESULTS = 7

torch.library.define("wordlm::scan_forward", f"(str cell, {_CALL_SCHEMA}) -> ({', '.join(['Tensor'] * _RESULTS)})")
torch.library.define(
    "wordlm::scan_backward",
    f"(str cell, Tensor[] given, bool[] wanted, {_CALL_SCHEMA}) -> ({', '.join(['Tensor'] * DIFFERENTIABLE)})",
)


def _forward(cell: str, *call: Any) -> tuple[Tensor, ...]:
    return scan.forward(kernel_of(cell), Call(*call))


def _backward(cell: str, given: Sequence[Tensor], wanted: Sequence[bool], *call: Any) -> tuple[Tensor, ...]:
    return scan.backward(kernel_of(cell), Call(*call), given, wanted)


@torch.library.register_fake("wordlm::scan_forward")
def _forward_shapes(cell: str, *arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    return tuple(call.x.new_empty(shape) for shape in scan.result_shapes(kernel_of(cell), call))


@torch.library.register_fake("wordlm::scan_backward")
def _backward_shapes(cell: str, given: Sequence[Tensor], wanted: Sequence[bool], *arguments: Any) -> tuple[Tensor, ...]:
    call = Call(*arguments)
    return tuple(call.x.new_empty(shape) for shape in scan.gradient_shapes(call, wanted))


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.cell, *call = inputs
    ctx.save_for_backward(*call[:TENSORS], *output[_DIFFERENTIABLE_RESULTS:])
    ctx.settings = call[TENSORS:]
    ctx.set_materialize_grads(False)


def _set_up_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    _save_for_backward(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[_DIFFERENTIABLE_RESULTS:])


def _differentiate(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    saved = ctx.saved_tensors
    call = Call(*saved[:TENSORS], *ctx.settings)
    shapes = scan.result_shapes(kernel_of(ctx.cell), call)[:_DIFFERENTIABLE_RESULTS]
    d_results = [call.x.new_zeros(shape) if d is None else d for d, shape in zip(upstream, shapes, strict=False)]
    wanted = list(ctx.needs_input_grad[1 : 1 + DIFFERENTIABLE])
    gradients: Sequence[Tensor | None]
    if torch.is_grad_enabled() or watching.is_transformed(*d_results):
        gradients = _differentiate_equations(ctx.cell, call, d_results, wanted)
    else:
        backward = torch.ops.wordlm.scan_backward if _needs_operator(d_results[0]) else _backward
        gradients = backward(ctx.cell, [*d_results, *saved[TENSORS:]], wanted, *call)
    results: list[Tensor | None] = [None] * (1 + len(call))
    for position, gradient in enumerate(gradients):
        if wanted[position]:
            results[1 + position] = gradient
    return tuple(results)


def _differentiate_equations(
    cell: str, call: Call, d_results: Sequence[Tensor], wanted: Sequence[bool]
) -> list[Tensor | None]:
    """Runs the layer again in plain operations, whose gradients can be batched and differentiated in their turn."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(call.x.device.type, enabled=False):
        # Differentiate by views, so that a weight does not also get the gradient of the earlier steps that gave h.
        names = itertools.compress(Call._fields, wanted)
        inputs = {name: getattr(call, name).view_as(getattr(call, name)) for name in names}
        call = call._replace(**inputs)
        results = unrolled.scan(cell_from_json(cell), call.x, direction_of(call), call.lengths, call.reverse)
    pairs = [(r, d) for r, d in zip(results, d_results, strict=True) if r is not None and r.requires_grad]
    if not pairs:
        return []
    outputs, d_outputs = zip(*pairs, strict=True)
    found = torch.autograd.grad(outputs, list(inputs.values()), d_outputs, create_graph=create_graph, allow_unused=True)
    by_name = dict(zip(inputs, found, strict=True))
    return [by_name.get(name) for name in Call._fields[:DIFFERENTIABLE]]


def direction_of(call: Call) -> Direction:
    return Direction(
        weight_ih=call.weight_ih,
        weight_hh=call.weight_hh,
        weight_hr=call.weight_hr,
        bias_ih=call.bias_ih,
        bias_hh=call.bias_hh,
        vectors=call.vectors,
        h=call.h,
        c=call.c,
        keep_h=call.rate_h if call.keep_h is None else call.keep_h,
        keep_c=call.rate_c if call.keep_c is None else call.keep_c,
    )


torch.library.impl("wordlm::scan_forward", ("cpu", "cuda"), _forward)
torch.library.impl("wordlm::scan_backward", ("cpu", "cuda"), _backward)
torch.library.register_autograd("wordlm::scan_forward", _differentiate, setup_context=_set_up_context)


class _Direct(torch.autograd.Function):
    """Calls the same kernels without torch's dispatcher, whose trips through Python measurably slow a small step."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, ...]:
        results = _forward(*arguments)
        _save_for_backward(ctx, arguments, results)
        return results[:_DIFFERENTIABLE_RESULTS]

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, *upstream)


def _needs_operator(tensor: Tensor) -> bool:
    return watching.is_traced(tensor) or torch.autograd._profiler_enabled()


def run_kernel(cell: str, call: Call) -> tuple[Tensor, ...]:
    """Runs one direction of one layer, and returns the output, the final h and the other final states."""
    if _needs_operator(call.x):
        results = torch.ops.wordlm.scan_forward(cell, *call)
    elif torch.is_grad_enabled():
        results = _Direct.apply(cell, *call)
    else:
        results = scan.forward(kernel_of(cell), call, inference=True)
    return results[:_DIFFERENTIABLE_RESULTS]
