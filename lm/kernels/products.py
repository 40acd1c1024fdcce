"""Decides who computes a CPU's large products: our kernels, or PyTorch's libraries."""

import os

import torch
from torch import Tensor

from lm.kernels import library
from lm.system import hardware
from lm.system.errors import UserError

_VARIABLE = "WORDLM_PRODUCTS"
_SHORTEST_SIDE = 32  # a thinner product is bound by memory, or by the cost of the call


def go_to_torch(dtype: torch.dtype, *sides: int) -> bool:
    """Returns whether PyTorch computes a product whose operands have this type and these lengths.

    It does where the CPU has matrix units for that type, and our kernels cannot use them.
    """
    route = os.environ.get(_VARIABLE) or "auto"
    if route not in ("auto", "torch", "wordlm"):
        raise UserError(f"{_VARIABLE}={route} names no route for the products; use auto, torch or wordlm")
    if route != "auto":
        return route == "torch"
    is_large = all(side >= _SHORTEST_SIDE for side in sides)
    return dtype == hardware.matrix_unit_type() and is_large and not library.has_tiles()


def multiply_in_torch(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor) -> None:
    """Writes a @ b to `out`, with PyTorch's product in `dtype`."""
    with torch.autocast("cpu", enabled=False):
        if dtype == out.dtype:
            torch.mm(a.detach(), b.detach(), out=out)
        else:
            out.copy_(a.detach().to(dtype) @ b.detach().to(dtype))
