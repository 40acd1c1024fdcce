"""A linear map through the fused CPU product."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.kernels import abi, buffers, library, products, watching


def product(a: Tensor, b: Tensor, precision: int | None = None) -> Tensor:
    """Returns a @ b for two CPU matrices, either of which may be a transposed view."""
    if a.dim() != 2 or b.dim() != 2 or a.shape[1] != b.shape[0]:
        raise ValueError(f"expected [m, k] and [k, n], got {tuple(a.shape)} and {tuple(b.shape)}")
    if a.dtype != b.dtype or a.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"expected two float32 or two float64 matrices, got {a.dtype} and {b.dtype}")
    precision = abi.precision_of(b) if precision is None else precision
    c = buffers.empty((a.shape[0], b.shape[1]), a)
    if products.go_to_torch(abi.PRECISIONS[precision], *a.shape, b.shape[1]):
        products.multiply_in_torch(a, b, abi.PRECISIONS[precision], c)
    else:
        own_product(a, b, precision, c)
    return c


def own_product(a: Tensor, b: Tensor, precision: int, c: Tensor) -> None:
    """Writes a @ b to c with our kernel. The caller has checked their shapes and types."""
    a_depth_major = not a.is_contiguous()
    b_depth_major = b.is_contiguous()
    fields = {
        "precision": precision,
        "rows": a.shape[0],
        "columns": b.shape[1],
        "depth": a.shape[1],
        "a": a.T.contiguous() if a_depth_major else a,
        "a_depth_major": a_depth_major,
        "b": b if b_depth_major else b.T.contiguous(),
        "b_depth_major": b_depth_major,
        "c": c,
    }
    library.call_on_cpu("product", "Product", fields)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.precision = abi.precision_of(weight)
        return product(x, weight.T, ctx.precision)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        if torch.is_grad_enabled() or watching.is_watched(upstream):
            return upstream @ weight, upstream.T @ x
        d_x = product(upstream, weight, ctx.precision)
        d_weight = product(upstream.T, x, ctx.precision)
        return d_x, d_weight


def linear(x: Tensor, weight: Tensor, fused: bool) -> Tensor:
    """Returns x [..., inputs] times the transpose of weight [outputs, inputs]."""
    if not fused or watching.is_watched(x) or library.library_for(x.device).cuda:
        return F.linear(x, weight)
    return _Linear.apply(x.flatten(0, -2), weight).view(*x.shape[:-1], -1)
