"""A layer on a GPU: our time loop, between products that are torch's, and so cuBLAS's."""

import os

import torch
from torch import Tensor

from lm.kernels import abi
from lm.kernels.abi import Fields
from lm.kernels.library import Library


def forward(kernels: Library, fields: Fields) -> None:
    x = fields["x"]
    hs = fields["hs"]
    dtype = abi.PRECISIONS[fields["precision"]]
    width = len(fields["weight_ih"])
    _product(x.flatten(0, 1), fields["weight_ih"].T, dtype, fields["gates"].flatten(0, 1)[:, :width])
    workspaces = {"hs_operand": hs, "recurrent": x.new_empty(fields["batch"], width)}
    if dtype != hs.dtype and "weight_hh" in fields:
        first = -1 if fields["reverse"] else 0
        workspaces["hs_operand"] = torch.empty_like(hs, dtype=dtype)
        workspaces["hs_operand"][first] = hs[first]
    if "weight_hr" in fields:
        workspaces["unprojected_operand"] = torch.empty_like(fields["unprojected"][0], dtype=dtype)
        workspaces["projected"] = torch.empty_like(hs[0])
    _run_time_loop(kernels, "forward", fields | workspaces)


def backward(kernels: Library, fields: Fields) -> None:
    """Fills those gradients that `fields` has room for."""
    _run_time_loop(kernels, "backward", fields)
    x = fields["x"]
    if "lengths" in fields:  # padding has zero gate gradients, but may hold NaN
        live = torch.arange(len(x), device=x.device)[:, None] < fields["lengths"]
        x = torch.where(live[..., None], x, 0)
    previous_hs = fields["hs"][1:] if fields["reverse"] else fields["hs"][:-1]
    d_ih = fields["d_gates_ih"].flatten(0, 1)  # [steps * batch, gates * hidden]
    d_hh = fields["d_gates_hh"].flatten(0, 1)
    dtype = d_ih.dtype
    if "d_x" in fields:
        _product(d_ih, fields["weight_ih"], dtype, fields["d_x"].flatten(0, 1))
    if "d_weight_ih" in fields:
        _product(d_ih.T, x.flatten(0, 1), dtype, fields["d_weight_ih"])
    if "d_weight_hh" in fields:
        _product(d_hh.T, previous_hs.flatten(0, 1), dtype, fields["d_weight_hh"])
    if "d_weight_hr" in fields:
        d_projected = fields["d_projected"].flatten(0, 1)
        _product(d_projected.T, fields["unprojected"].flatten(0, 1), dtype, fields["d_weight_hr"])
    for name, d_gates in (("d_bias_ih", d_ih), ("d_bias_hh", d_hh)):
        if name in fields:
            torch.sum(d_gates, 0, dtype=fields[name].dtype, out=fields[name])


def _run_time_loop(kernels: Library, name: str, fields: Fields) -> None:
    device = fields["x"].device
    dtype = abi.PRECISIONS[fields["precision"]]
    weights = {key: fields[key].to(dtype) for key in ("weight_hh", "weight_hr") if key in fields}
    persistent = os.environ.get("WORDLM_PERSISTENT", "0") not in ("", "0")
    kernels.call(name, abi.pack("Layer", device, **fields | weights, persistent=persistent), device)


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor) -> None:
    if dtype == out.dtype:
        torch.mm(a, b, out=out)
    else:
        with torch.autocast(a.device.type, enabled=False):
            out.copy_(torch.mm(a.to(dtype), b.to(dtype)))
