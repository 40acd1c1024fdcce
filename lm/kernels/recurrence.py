"""Checks a layer's tensors, allocates its results and calls its kernels, on a CPU or a GPU."""

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library
from lm.kernels.abi import ACTIVATIONS, CELLS, GATES
from lm.kernels.checks import check_length_values, check_tensor

Shape = tuple[int, ...]


class Options(NamedTuple):
    """Values of the enums in `csrc/abi.h`."""

    precision: int
    cell: int
    gate_activation: int
    cell_activation: int
    reverse: int


class Call(NamedTuple):
    """The arguments of `wordlm::rnn_forward`."""

    x: Tensor
    h: Tensor
    c: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    lengths: Tensor | None
    keep_h: Tensor | None
    keep_c: Tensor | None
    rate_h: float
    rate_c: float
    options: Sequence[int]

    def result_shapes(self) -> list[Shape]:
        """Of output, h, c, and what the backward pass needs: gates, hs, cs."""
        (steps, batch, _), (width, hidden) = self.x.shape, self.weight_hh.shape
        state, states = (batch, hidden), (steps + 1, batch, hidden)
        return [(steps, batch, hidden), state, state, (steps, batch, width), states, states]

    def gradient_shapes(self, wanted: Sequence[bool]) -> list[Shape]:
        inputs = (self.x, self.h, self.c, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return [tuple(t.shape) if want and t is not None else (0,) for t, want in zip(inputs, wanted, strict=True)]


def _describe(call: Call) -> dict[str, Any]:
    """The fields of `Layer` that both passes share. The operators are public, so all is checked."""
    options, x = Options(*call.options), call.x
    limits = (len(abi.PRECISIONS), len(CELLS), len(ACTIVATIONS), len(ACTIVATIONS), 2)
    if not all(0 <= value < limit for value, limit in zip(options, limits, strict=True)):
        raise ValueError(f"options: expected values below {limits}, got {tuple(options)}")
    real = torch.float64 if abi.PRECISIONS[options.precision] == torch.float64 else torch.float32
    if x.dim() != 3 or call.h.dim() != 2 or 0 in (x.shape[0], x.shape[2], call.h.shape[1]):
        raise ValueError(f"expected x [steps, batch, inputs] and h [batch, hidden], got {x.shape} and {call.h.shape}")
    (steps, batch, inputs), hidden = x.shape, call.h.shape[1]
    if (call.c is None) != (CELLS[options.cell] == "gru"):
        raise ValueError("expected c for an LSTM and none for a GRU")
    width = GATES[CELLS[options.cell]] * hidden
    shapes = {
        "x": x.shape,
        "h": (batch, hidden),
        "c": (batch, hidden),
        "weight_ih": (width, inputs),
        "weight_hh": (width, hidden),
        "bias_ih": (width,),
        "bias_hh": (width,),
        "keep_h": (steps, batch, hidden),
        "keep_c": (steps, batch, hidden),
    }
    fields: dict[str, Any] = {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden}
    for name, shape in shapes.items():
        if (tensor := getattr(call, name)) is not None:
            check_tensor(name, tensor, shape, real, x.device)
            if name not in ("h", "c"):
                fields[name] = tensor.contiguous()
    if call.lengths is not None:
        check_tensor("lengths", call.lengths, (batch,), torch.int64, call.lengths.device)
        if call.lengths.is_cpu:
            check_length_values(call.lengths.tolist(), steps)
        fields["lengths"] = call.lengths.to(x.device).contiguous()
    return {**fields, **options._asdict(), "rate_h": call.rate_h, "rate_c": call.rate_c}


def forward(call: Call, inference: bool = False) -> tuple[Tensor, ...]:
    fields, device = _describe(call) | {"inference": inference}, call.x.device
    kernels = library.library_for(device)
    output, h, c, gates, hs, cs = (buffers.empty(shape, call.x) for shape in call.result_shapes())
    first, last = (-1, 0) if fields["reverse"] else (0, -1)
    hs[first] = call.h
    if call.c is None:
        cs[last] = 0
    else:
        cs[first] = call.c
    if kernels.cuda:
        fields |= _prepare_cuda_forward(fields, gates, hs)
    kernels.call("forward", abi.pack("Layer", device, **fields, gates=gates, hs=hs, cs=cs, output=output), device)
    return output, h.copy_(hs[last]), c.copy_(cs[last]), gates, hs, cs


def backward(
    call: Call,
    d_output: Tensor,
    d_h: Tensor,
    d_c: Tensor,
    gates: Tensor,
    hs: Tensor,
    cs: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor, ...]:
    fields, device = _describe(call), call.x.device
    given = {"d_output": d_output, "d_h": d_h, "d_c": d_c, "gates": gates, "hs": hs, "cs": cs}
    for (name, tensor), shape in zip(given.items(), call.result_shapes(), strict=True):
        check_tensor(name, tensor, shape, call.x.dtype, device)
        changed_in_place = name in ("d_h", "d_c")
        fields[name] = tensor.clone(memory_format=torch.contiguous_format) if changed_in_place else tensor.contiguous()
    names = ("d_x", "d_h", "d_c", "d_weight_ih", "d_weight_hh", "d_bias_ih", "d_bias_hh")
    shapes = dict(zip(names, call.gradient_shapes(wanted), strict=True))
    results = {name: buffers.empty(s, call.x) for name, s in shapes.items() if s != (0,) and name not in given}

    kernels = library.library_for(device)
    like = call.x.new_empty(0, dtype=abi.PRECISIONS[fields["precision"]]) if kernels.cuda else call.x
    fields["d_gates_ih"] = buffers.empty(gates.shape, like)
    fields["d_gates_hh"] = buffers.empty(gates.shape, like) if call.c is None else fields["d_gates_ih"]
    if kernels.cuda:
        fields |= {"weight_hh": fields["weight_hh"].to(like.dtype), "persistent": _persistent()}
        kernels.call("backward", abi.pack("Layer", device, **fields), device)
        _finish_cuda_backward(fields, results)
    else:
        if call.lengths is not None and "d_x" in results:
            results["d_x"].zero_()
        kernels.call("backward", abi.pack("Layer", device, **fields, **results), device)
    found = fields | results
    return tuple(call.x.new_empty(0) if shape == (0,) else found[name] for name, shape in shapes.items())


# On a GPU the products outside the time loop are torch's, and so cuBLAS's.


def _persistent() -> bool:
    return os.environ.get("WORDLM_PERSISTENT", "0") not in ("", "0")


def _product(a: Tensor, b: Tensor, dtype: torch.dtype, out: Tensor) -> None:
    out = out.view(a.shape[0], b.shape[1])
    if dtype == out.dtype:
        torch.mm(a, b, out=out)
    else:
        with torch.autocast(a.device.type, enabled=False):
            out.copy_(torch.mm(a.to(dtype), b.to(dtype)))


def _prepare_cuda_forward(fields: dict[str, Any], gates: Tensor, hs: Tensor) -> dict[str, Any]:
    dtype = abi.PRECISIONS[fields["precision"]]
    _product(fields["x"].flatten(0, 1), fields["weight_ih"].T, dtype, gates)
    hs_operand = hs
    if dtype != hs.dtype:
        first = -1 if fields["reverse"] else 0
        hs_operand = torch.empty_like(hs, dtype=dtype)
        hs_operand[first] = hs[first]
    return {
        "weight_hh": fields["weight_hh"].to(dtype),
        "hs_operand": hs_operand,
        "recurrent": torch.empty_like(gates[0]),
        "persistent": _persistent(),
    }


def _finish_cuda_backward(fields: dict[str, Any], results: dict[str, Tensor]) -> None:
    x, hs = fields["x"], fields["hs"]
    d_ih, d_hh = fields["d_gates_ih"].flatten(0, 1), fields["d_gates_hh"].flatten(0, 1)
    if "lengths" in fields:  # padding has zero gate gradients, but may hold NaN
        live = torch.arange(len(x), device=x.device)[:, None] < fields["lengths"]
        x = torch.where(live[..., None], x, 0)
    factors = {
        "d_x": (d_ih, fields["weight_ih"]),
        "d_weight_ih": (d_ih.T, x.flatten(0, 1)),
        "d_weight_hh": (d_hh.T, (hs[1:] if fields["reverse"] else hs[:-1]).flatten(0, 1)),
    }
    for name, out in results.items():
        if name in factors:
            _product(*factors[name], d_ih.dtype, out)
        else:
            torch.sum(d_ih if name == "d_bias_ih" else d_hh, 0, dtype=out.dtype, out=out)
