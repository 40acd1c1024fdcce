"""Checks a layer's tensors, allocates its results and calls its kernels, on a CPU or a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lm.kernels import abi, buffers, cpu_scan, cuda_scan, library
from lm.kernels.abi import Fields
from lm.kernels.cell import CellKernel
from lm.kernels.checks import check_length_values, check_tensor

Shape = tuple[int, ...]

NO_GRADIENT = (0,)  # an operator cannot return None, so an empty tensor stands in


class Call(NamedTuple):
    """The kernels' arguments for one direction of one layer. `Layer` in csrc/abi.h gives the shapes."""

    x: Tensor
    h: Tensor
    c: Tensor | None
    weight_ih: Tensor
    weight_hh: Tensor | None
    weight_hr: Tensor | None
    bias_ih: Tensor | None
    bias_hh: Tensor | None
    vectors: Tensor | None
    lengths: Tensor | None
    keep_h: Tensor | None
    keep_c: Tensor | None
    rate_h: float
    rate_c: float
    precision: int
    reverse: bool


DIFFERENTIABLE = Call._fields.index("lengths")  # the number of leading fields of `Call` that can have a gradient
TENSORS = Call._fields.index("rate_h")
_GRADIENT_NAMES = [f"d_{name}" for name in Call._fields[:DIFFERENTIABLE]]
# The last four are for the backward pass.
_RESULT_NAMES = ("output", "h", "c", "gates", "hs", "cs", "unprojected")


def result_shapes(cell: CellKernel, call: Call) -> list[Shape]:
    """Returns the shapes of `forward`'s results, in the order of `_RESULT_NAMES`."""
    steps, batch, _ = call.x.shape
    hidden = call.weight_ih.shape[0] // cell.gates
    outputs = call.h.shape[1]
    others = (cell.states - 1) * hidden
    return [
        (steps, batch, outputs),
        (batch, outputs),
        (batch, others),
        (steps, batch, cell.slots * hidden),
        (steps + 1, batch, outputs),
        (steps + 1, batch, others),
        (steps, batch, 0 if call.weight_hr is None else hidden),
    ]


def gradient_shapes(call: Call, wanted: Sequence[bool]) -> list[Shape]:
    return [
        tuple(tensor.shape) if is_wanted and isinstance(tensor, Tensor) else NO_GRADIENT
        for tensor, is_wanted in zip(call[:DIFFERENTIABLE], wanted, strict=True)
    ]


def _check_parts(cell: CellKernel, call: Call) -> None:
    if not 0 <= call.precision < len(abi.PRECISIONS):
        raise ValueError(f"precision: expected a value below {len(abi.PRECISIONS)}, got {call.precision}")
    x = call.x
    if x.dim() != 3 or call.h.dim() != 2 or 0 in (x.shape[0], x.shape[2], call.h.shape[1]):
        raise ValueError(f"expected x [steps, batch, inputs] and h [batch, outputs], got {x.shape} and {call.h.shape}")
    if call.weight_ih.dim() != 2 or len(call.weight_ih) < cell.gates:
        raise ValueError(f"weight_ih: expected shape ({cell.gates} * hidden, inputs), got {call.weight_ih.shape}")
    for name, is_needed in (("c", cell.states > 1), ("weight_hh", cell.recurrent), ("vectors", cell.vectors > 0)):
        if (getattr(call, name) is not None) != is_needed:
            raise ValueError(f"{name}: expected {'a tensor' if is_needed else 'None'} for this cell")
    if call.weight_hr is not None and (cell.reads_h or not cell.recurrent):
        raise ValueError("weight_hr: expected None, unless the cell sees h through weight_hh alone")


def _shared_fields(cell: CellKernel, call: Call) -> Fields:
    """Returns the fields of `Layer` that both passes need. Checks every tensor, since the operators are public."""
    _check_parts(cell, call)
    x = call.x
    dtype = torch.float64 if abi.PRECISIONS[call.precision] == torch.float64 else torch.float32
    steps, batch, inputs = x.shape
    hidden = len(call.weight_ih) // cell.gates
    outputs = hidden if call.weight_hr is None else call.h.shape[1]
    width = cell.gates * hidden
    shapes = {
        "x": x.shape,
        "h": (batch, outputs),
        "c": (batch, (cell.states - 1) * hidden),
        "weight_ih": (width, inputs),
        "weight_hh": (width, outputs),
        "weight_hr": (outputs, hidden),
        "bias_ih": (width,),
        "bias_hh": (width,),
        "vectors": (cell.vectors, hidden),
        "keep_h": (steps, batch, outputs),
        "keep_c": (steps, batch, hidden),
    }
    fields: Fields = {
        "precision": call.precision,
        "reverse": call.reverse,
        "steps": steps,
        "batch": batch,
        "inputs": inputs,
        "hidden": hidden,
        "outputs": outputs,
        "gate_count": cell.gates,
        "slots": cell.slots,
        "rate_h": call.rate_h,
        "rate_c": call.rate_c,
    }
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
    return fields


def forward(cell: CellKernel, call: Call, inference: bool = False) -> tuple[Tensor, ...]:
    """Runs the forward pass, and returns the tensors that `_RESULT_NAMES` lists."""
    fields = _shared_fields(cell, call)
    output, h, c, gates, hs, cs, unprojected = (buffers.empty(shape, call.x) for shape in result_shapes(cell, call))
    first, last = (-1, 0) if call.reverse else (0, -1)
    initial = [(hs[first], call.h)]
    if call.c is not None:
        initial.append((cs[first], call.c))
    final = [(h, hs[last]), (c, cs[last])]
    fields.update(inference=inference, gates=gates, hs=hs, cs=cs, unprojected=unprojected, output=output)
    own = library.cell_library_for(cell.source, call.x.device)
    runner = cuda_scan if own.cuda else cpu_scan
    runner.forward(own, fields, initial, final)
    return output, h, c, gates, hs, cs, unprojected


def backward(cell: CellKernel, call: Call, given: Sequence[Tensor], wanted: Sequence[bool]) -> tuple[Tensor, ...]:
    """Returns the gradient of each differentiable field of `call`, or an empty tensor where none is wanted.

    `given` holds the gradients of `forward`'s first three results, and then its other results.
    """
    fields = _shared_fields(cell, call)
    x = call.x
    names = ("d_output", "d_h", "d_c", *_RESULT_NAMES[3:])
    final_gradients = []
    for name, tensor, shape in zip(names, given, result_shapes(cell, call), strict=True):
        check_tensor(name, tensor, shape, x.dtype, x.device)
        if name in ("d_h", "d_c"):  # the kernel turns them into the initial state's gradients, in place
            fields[name] = tensor.new_empty(shape)
            final_gradients.append((fields[name], tensor))
        else:
            fields[name] = tensor.contiguous()
    own = library.cell_library_for(cell.source, x.device)
    operand = x.new_empty(0, dtype=abi.PRECISIONS[call.precision]) if own.cuda else x
    fields |= _backward_workspaces(cell, call, operand)
    shapes = dict(zip(_GRADIENT_NAMES, gradient_shapes(call, wanted), strict=True))
    for name, shape in shapes.items():
        if shape != NO_GRADIENT and name not in fields:
            fields[name] = buffers.empty(shape, x)

    runner = cuda_scan if own.cuda else cpu_scan
    runner.backward(own, fields, final_gradients)
    if cell.vectors:
        fields["d_vectors"] = fields["d_vectors"].sum(0)
    return tuple(x.new_empty(0) if shape == NO_GRADIENT else fields[name] for name, shape in shapes.items())


def _backward_workspaces(cell: CellKernel, call: Call, operand: Tensor) -> Fields:
    """Allocates the backward pass's workspaces. Those that matrix products read get the dtype of `operand`."""
    steps, batch, _ = call.x.shape
    gates_shape = (steps, batch, len(call.weight_ih))
    d_gates = buffers.empty(gates_shape, operand)
    fields = {"d_gates_ih": d_gates, "d_gates_hh": d_gates}
    if not cell.terms_share_gradient:
        fields["d_gates_hh"] = buffers.empty(gates_shape, operand)
    if call.vectors is not None:
        fields["d_vectors"] = call.x.new_zeros(batch, *call.vectors.shape)
    if call.weight_hr is not None:
        outputs, hidden = call.weight_hr.shape
        fields["d_projected"] = buffers.empty((steps, batch, outputs), operand)
        fields["d_unprojected"] = call.x.new_empty(batch, hidden)
    return fields
