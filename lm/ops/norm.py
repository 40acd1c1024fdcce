"""An RMS norm with an optional SiLU gate, as a CPU kernel and in plain tensor operations."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.kernels import abi, buffers, library
from lm.kernels.checks import check_tensor
from lm.ops.first_order import first_order_only


class Norm(NamedTuple):
    width: int  # The last axis is cut into groups of this many values, each with its own norm.
    epsilon: float = 1e-6
    factor: float = 1.0
    gate_first: bool = False
    normalises: bool = True


def gated_norm(x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: Norm, fused: bool) -> Tensor:
    """Divides x by its root mean square, and multiplies it by `weight` [width], the factor and silu(gate)."""
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    gate = None if gate is None else gate.to(x.dtype)
    if fused and library.cpu_kernels_take(x):
        result: Tensor = _GatedNorm.apply(x, gate, weight, norm)
        return result
    if gate is not None and norm.gate_first:
        x = x * F.silu(gate)
    groups = x.unflatten(-1, (-1, norm.width))
    if norm.normalises:
        groups = groups * (groups.square().mean(-1, keepdim=True) + norm.epsilon).rsqrt()
    if weight is not None:
        groups = groups * weight
    x = groups.flatten(-2) if norm.factor == 1 else groups.flatten(-2) * norm.factor
    return x if gate is None or norm.gate_first else x * F.silu(gate)


def gated(x: Tensor, gate: Tensor, fused: bool) -> Tensor:
    """Returns x * silu(gate)."""
    return gated_norm(x, gate, None, Norm(x.shape[-1], normalises=False), fused)


def with_length(x: Tensor, width: int, length: float, fused: bool) -> Tensor:
    """Scales each group of `width` values so that its L2 norm is `length`."""
    return gated_norm(x, None, None, Norm(width, epsilon=1e-6 / width, factor=length * width**-0.5), fused)


def _as_rows(x: Tensor) -> Tensor:
    rows = x.reshape(-1, x.shape[-1])
    return rows if rows.stride(1) == 1 else rows.contiguous()


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate: Tensor | None, weight: Tensor | None, norm: Norm) -> Tensor:
        rows = _as_rows(x)
        groups = rows.unflatten(1, (-1, norm.width)).shape[1]
        fields: abi.Fields = norm._asdict() | {
            "rows": len(rows),
            "groups": groups,
            "x": rows,
            "x_stride": rows.stride(0),
        }
        fields |= {"gate": None, "weight": weight}
        if gate is not None:
            check_tensor("gate", gate, x.shape, None, x.device)
            fields["gate"] = _as_rows(gate)
            fields["gate_stride"] = fields["gate"].stride(0)
        if weight is not None:
            check_tensor("weight", weight, [norm.width], None, x.device)
        abi.save_for_backward(ctx, fields)
        y = buffers.empty(x.shape, x)
        library.call_on_cpu("gated_norm_forward", "GatedNorm", fields | {"y": y})
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        fields = abi.saved_fields(ctx)
        gradients = {
            "d_x": buffers.empty(d_y.shape, d_y),
            "d_gate": None if fields["gate"] is None else buffers.empty(d_y.shape, d_y),
            "d_weight": None if fields["weight"] is None else d_y.new_empty(fields["width"]),
        }
        library.call_on_cpu("gated_norm_backward", "GatedNorm", fields | gradients | {"d_y": d_y.contiguous()})
        return *gradients.values(), None
