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
Fields = dict[str, Any]  # of `Layer` in csrc/abi.h: sizes, options and tensors


class Options(NamedTuple):
    """Values of the enums in `csrc/abi.h`."""

    precision: int
    cell: int
    gate_activation: int
    cell_activation: int
    reverse: int


_OPTION_LIMITS = (len(abi.PRECISIONS), len(CELLS), len(ACTIVATIONS), len(ACTIVATIONS), 2)
_GRADIENT_NAMES = ("d_x", "d_h", "d_c", "d_weight_ih", "d_weight_hh", "d_bias_ih", "d_bias_hh")
_NO_GRADIENT = (0,)  # an operator cannot return None, so an empty tensor stands in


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
        steps, batch, _ = self.x.shape
        width, hidden = self.weight_hh.shape
        output = (steps, batch, hidden)
        state = (batch, hidden)
        gates = (steps, batch, width)
        states = (steps + 1, batch, hidden)
        return [output, state, state, gates, states, states]

    def gradient_shapes(self, wanted: Sequence[bool]) -> list[Shape]:
        inputs = (self.x, self.h, self.c, self.weight_ih, self.weight_hh, self.bias_ih, self.bias_hh)
        return [
            tuple(tensor.shape) if is_wanted and tensor is not None else _NO_GRADIENT
            for tensor, is_wanted in zip(inputs, wanted, strict=True)
        ]


def _shared_fields(call: Call) -> Fields:
    """The fields that both passes need. The operators are public, so all is checked."""
    options = Options(*call.options)
    if not all(0 <= value < limit for value, limit in zip(options, _OPTION_LIMITS, strict=True)):
        raise ValueError(f"options: expected values below {_OPTION_LIMITS}, got {tuple(options)}")
    dtype = torch.float64 if abi.PRECISIONS[options.precision] == torch.float64 else torch.float32
    x = call.x
    if x.dim() != 3 or call.h.dim() != 2 or 0 in (x.shape[0], x.shape[2], call.h.shape[1]):
        raise ValueError(f"expected x [steps, batch, inputs] and h [batch, hidden], got {x.shape} and {call.h.shape}")
    steps, batch, inputs = x.shape
    hidden = call.h.shape[1]
    cell = CELLS[options.cell]
    if (call.c is None) != (cell == "gru"):
        raise ValueError("expected c for an LSTM and none for a GRU")
    width = GATES[cell] * hidden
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
    fields: Fields = {"steps": steps, "batch": batch, "inputs": inputs, "hidden": hidden}
    for name, shape in shapes.items():
        tensor = getattr(call, name)
        if tensor is None:
            continue
        check_tensor(name, tensor, shape, dtype, x.device)
        if name not in ("h", "c"):  # the kernels read those from hs and cs
            fields[name] = tensor.contiguous()
    if call.lengths is not None:
        check_tensor("lengths", call.lengths, (batch,), torch.int64, call.lengths.device)
        if call.lengths.is_cpu:
            check_length_values(call.lengths.tolist(), steps)
        fields["lengths"] = call.lengths.to(x.device).contiguous()
    return {**fields, **options._asdict(), "rate_h": call.rate_h, "rate_c": call.rate_c}


def forward(call: Call, inference: bool = False) -> tuple[Tensor, ...]:
    fields = _shared_fields(call)
    fields["inference"] = inference
    device = call.x.device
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
    struct = abi.pack("Layer", device, **fields, gates=gates, hs=hs, cs=cs, output=output)
    kernels.call("forward", struct, device)
    h.copy_(hs[last])
    c.copy_(cs[last])
    return output, h, c, gates, hs, cs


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
    fields = _shared_fields(call)
    device = call.x.device
    given = {"d_output": d_output, "d_h": d_h, "d_c": d_c, "gates": gates, "hs": hs, "cs": cs}
    for (name, tensor), shape in zip(given.items(), call.result_shapes(), strict=True):
        check_tensor(name, tensor, shape, call.x.dtype, device)
        if name in ("d_h", "d_c"):  # the kernel turns them into the initial state's gradients, in place
            fields[name] = tensor.clone(memory_format=torch.contiguous_format)
        else:
            fields[name] = tensor.contiguous()
    shapes = dict(zip(_GRADIENT_NAMES, call.gradient_shapes(wanted), strict=True))
    results = {}
    for name, shape in shapes.items():
        if shape != _NO_GRADIENT and name not in given:
            results[name] = buffers.empty(shape, call.x)

    kernels = library.library_for(device)
    operand = call.x.new_empty(0, dtype=abi.PRECISIONS[fields["precision"]]) if kernels.cuda else call.x
    fields["d_gates_ih"] = buffers.empty(gates.shape, like=operand)
    if call.c is None:  # a GRU's reset gate scales the recurrent term alone
        fields["d_gates_hh"] = buffers.empty(gates.shape, like=operand)
    else:
        fields["d_gates_hh"] = fields["d_gates_ih"]
    if kernels.cuda:
        fields["weight_hh"] = fields["weight_hh"].to(operand.dtype)
        fields["persistent"] = _persistent()
        kernels.call("backward", abi.pack("Layer", device, **fields), device)
        _finish_cuda_backward(fields, results)
    else:
        if call.lengths is not None and "d_x" in results:
            results["d_x"].zero_()
        kernels.call("backward", abi.pack("Layer", device, **fields, **results), device)
    gradients = fields | results
    return tuple(call.x.new_empty(0) if shape == _NO_GRADIENT else gradients[name] for name, shape in shapes.items())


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


def _prepare_cuda_forward(fields: Fields, gates: Tensor, hs: Tensor) -> Fields:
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


def _finish_cuda_backward(fields: Fields, results: dict[str, Tensor]) -> None:
    x = fields["x"]
    if "lengths" in fields:  # padding has zero gate gradients, but may hold NaN
        live = torch.arange(len(x), device=x.device)[:, None] < fields["lengths"]
        x = torch.where(live[..., None], x, 0)
    previous_hs = fields["hs"][1:] if fields["reverse"] else fields["hs"][:-1]
    d_ih = fields["d_gates_ih"].flatten(0, 1)  # [steps * batch, gates * hidden]
    d_hh = fields["d_gates_hh"].flatten(0, 1)
    dtype = d_ih.dtype
    if "d_x" in results:
        _product(d_ih, fields["weight_ih"], dtype, results["d_x"])
    if "d_weight_ih" in results:
        _product(d_ih.T, x.flatten(0, 1), dtype, results["d_weight_ih"])
    if "d_weight_hh" in results:
        _product(d_hh.T, previous_hs.flatten(0, 1), dtype, results["d_weight_hh"])
    for name, d_gates in (("d_bias_ih", d_ih), ("d_bias_hh", d_hh)):
        if name in results:
            torch.sum(d_gates, 0, dtype=results[name].dtype, out=results[name])
