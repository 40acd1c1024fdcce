"""Decides who computes a CPU's large products: our kernels, or PyTorch's libraries, which can use its matrix units."""

import functools
import os
import platform
import sys

import torch
from torch import Tensor

from lm.system.errors import UserError

_VARIABLE = "WORDLM_PRODUCTS"
_SHORTEST_SIDE = 32  # a thinner product is bound by memory, or by the cost of the call


@functools.cache
def fastest_in_torch() -> torch.dtype | None:
    """Returns the type that PyTorch multiplies with hardware that our kernels leave idle, if this CPU has any."""
    if platform.machine().lower() not in ("arm64", "aarch64"):
        return torch.bfloat16 if torch.cpu._is_amx_tile_supported() else None
    if sys.platform == "darwin":  # through Accelerate
        return torch.float32
    has_bfloat16 = torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return torch.bfloat16 if has_bfloat16 else None


def _route() -> str:
    route = os.environ.get(_VARIABLE) or "auto"
    if route not in ("auto", "torch", "wordlm"):
        raise UserError(f"{_VARIABLE}={route} names no route for the products; use auto, torch or wordlm")
    return route


def goes_to_torch(dtype: torch.dtype, *sides: int) -> bool:
    """Returns whether PyTorch computes a product whose operands have this type and these lengths."""
    route = _route()
    if route != "auto":
        return route == "torch"
    return dtype == fastest_in_torch() and all(side >= _SHORTEST_SIDE for side in sides)


def bfloat16_pays() -> bool:
    """Returns whether bfloat16 products are faster than float32 ones, on the route that they would take."""
    if fastest_in_torch() == torch.bfloat16:  # then ours have no such instructions, or slow ones
        return goes_to_torch(torch.bfloat16)
    return bool(torch.cpu._is_avx512_bf16_supported())


def multiply(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor) -> None:
    """Writes a @ b to `out`, with PyTorch's product in `dtype`."""
    with torch.autocast("cpu", enabled=False):
        if dtype == out.dtype:
            torch.mm(a.detach(), b.detach(), out=out)
        else:
            out.copy_(a.detach().to(dtype) @ b.detach().to(dtype))
