"""Runs the scan with the kernel in csrc/cpu/matrix_scan.cpp. A GPU or a tracer gets the chunked scan instead."""

from typing import Any

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library, watching
from lm.rnn.matrix import chunks
from lm.rnn.matrix.unrolled import Inputs


def scan(inputs: Inputs) -> tuple[Tensor, Tensor]:
    is_watched = any(watching.is_watched(each) for each in inputs if each is not None)
    if not inputs.v.is_cpu or is_watched or library.library_for(inputs.v.device).cuda:
        return chunks.scan(inputs)
    strided = [each if each.stride(3) == 1 else each.contiguous() for each in inputs[:3]]
    dense = [None if each is None else each.contiguous() for each in inputs[3:]]
    result: tuple[Tensor, Tensor] = _Scan.apply(*strided, *dense)
    return result


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps, batch, heads, key_size = k.shape
        fields: abi.Fields = {
            "precision": abi.PRECISIONS.index(v.dtype),
            "steps": steps,
            "batch": batch,
            "heads": heads,
            "key_size": key_size,
            "value_size": v.shape[3],
            "decays": log_decay.shape[3],
            "strides": torch.tensor([each.stride()[:3] for each in (q, k, v)]),
            "q": q,
            "k": k,
            "v": v,
            "log_decay": log_decay,
            "beta": beta,
            "state": state,
            "errors": None if beta is None else buffers.empty(v.shape, v),
        }
        abi.save_for_backward(ctx, fields)
        ctx.set_materialize_grads(False)
        output = buffers.empty(v.shape, v)
        final_state = buffers.empty(state.shape, v)
        library.call_on_cpu(
            "matrix_scan_forward", "MatrixScan", fields | {"output": output, "final_state": final_state}
        )
        return output, final_state

    @staticmethod
    def backward(ctx: Any, d_output: Tensor | None, d_final_state: Tensor | None) -> tuple[Tensor | None, ...]:
        fields = abi.saved_fields(ctx)
        if torch.is_grad_enabled() or watching.is_transformed(*(d for d in (d_output, d_final_state) if d is not None)):
            return _gradients_by_chunks(Inputs(*(fields[name] for name in Inputs._fields)), d_output, d_final_state)
        state = fields["state"]
        by_head = (fields["steps"], fields["batch"], fields["heads"])
        upstream = {
            "d_output": state.new_zeros(*by_head, fields["value_size"]) if d_output is None else d_output.contiguous(),
            "d_final_state": None if d_final_state is None else d_final_state.contiguous(),
        }
        sizes = {"d_q": "key_size", "d_k": "key_size", "d_v": "value_size", "d_log_decay": "decays"}
        gradients: abi.Fields = {name: buffers.empty((*by_head, fields[size]), state) for name, size in sizes.items()}
        gradients["d_beta"] = None if fields["beta"] is None else state.new_empty(by_head)
        gradients["d_state"] = buffers.empty(state.shape, state) if ctx.needs_input_grad[5] else None
        library.call_on_cpu("matrix_scan_backward", "MatrixScan", fields | upstream | gradients)
        return tuple(gradients.values())


def _gradients_by_chunks(inputs: Inputs, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
    """Returns the gradients by running the chunked scan, so that they can be batched or differentiated again."""
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # q, k and v may be the same tensor. A view of each keeps their gradients apart.
        views: list[Any] = [None if each is None else each.view_as(each) for each in inputs]
        results = chunks.scan(Inputs(*views))
    wanted = [each for each in views if each is not None and each.requires_grad]
    pairs = [(result, d) for result, d in zip(results, upstream, strict=True) if d is not None and result.requires_grad]
    if not pairs:
        return (None,) * len(inputs)
    outputs, d_outputs = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(outputs, wanted, d_outputs, create_graph=create_graph, allow_unused=True))
    return tuple(next(found) if each is not None and each.requires_grad else None for each in views)
