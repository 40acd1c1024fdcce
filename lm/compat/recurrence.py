"""The first release's binding of the layer kernels, and its operators `wordlm::rnn_forward` and `rnn_backward`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.compat.cells import ACTIVATIONS, CELLS
from lm.kernels import scan
from lm.rnn.base import CELLS_WITH_ACTIVATIONS
from lm.rnn.definition import kernel_of

_CALL_SCHEMA = (
    "Tensor x, Tensor h, Tensor? c, Tensor weight_ih, Tensor weight_hh, Tensor? bias_ih, Tensor? bias_hh, "
    "Tensor? lengths, Tensor? keep_h, Tensor? keep_c, float rate_h, float rate_c, int[] options"
)


class Options(NamedTuple):
    precision: int
    cell: int
    gate_activation: int
    cell_activation: int
    reverse: int


class Call(NamedTuple):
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

    def result_shapes(self) -> list[scan.Shape]:
        cell, call = _translate(self)
        output, h, _, *saved, _ = scan.result_shapes(kernel_of(cell), call)
        return [output, h, h, *saved]

    def gradient_shapes(self, wanted: Sequence[bool]) -> list[scan.Shape]:
        return _old_gradients(scan.gradient_shapes(_translate(self)[1], _new_wanted(wanted)))


_OLD_GRADIENTS = Call._fields[:7]
_NEW_GRADIENTS = scan.Call._fields[: scan.DIFFERENTIABLE]


def _translate(old: Call) -> tuple[str, scan.Call]:
    fields = old._asdict()
    options = Options(*fields.pop("options"))
    cell_with = CELLS_WITH_ACTIVATIONS[CELLS[options.cell]]
    cell = cell_with(ACTIVATIONS[options.gate_activation], ACTIVATIONS[options.cell_activation])
    call = scan.Call(**fields, weight_hr=None, vectors=None, precision=options.precision, reverse=bool(options.reverse))
    return cell.json, call


def _new_wanted(wanted: Sequence[bool]) -> list[bool]:
    by_name = dict(zip(_OLD_GRADIENTS, wanted, strict=True))
    return [by_name.get(name, False) for name in _NEW_GRADIENTS]


def _old_gradients(gradients: Sequence[Any]) -> list[Any]:
    return [gradients[_NEW_GRADIENTS.index(name)] for name in _OLD_GRADIENTS]


def forward(call: Call, inference: bool = False) -> tuple[Tensor, ...]:
    cell, new_call = _translate(call)
    output, h, c, gates, hs, cs, _ = torch.ops.wordlm.scan_forward(cell, *new_call)
    return output, h, torch.zeros_like(h) if call.c is None else c, gates, hs, cs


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
    cell, new_call = _translate(call)
    given = [d_output, d_h, d_c[:, : cs.shape[2]], gates, hs, cs, gates[..., :0]]
    with torch.no_grad():
        return tuple(_old_gradients(torch.ops.wordlm.scan_backward(cell, given, _new_wanted(wanted), *new_call)))


def _backward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    return backward(Call(*arguments[7:]), *arguments[:7])


torch.library.define("wordlm::rnn_forward", f"({_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)")
torch.library.define(
    "wordlm::rnn_backward",
    "(Tensor d_output, Tensor d_h, Tensor d_c, Tensor gates, Tensor hs, Tensor cs, bool[] wanted, "
    f"{_CALL_SCHEMA}) -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
)
torch.library.impl("wordlm::rnn_forward", "CompositeImplicitAutograd", lambda *arguments: forward(Call(*arguments)))
torch.library.impl("wordlm::rnn_backward", "CompositeImplicitAutograd", _backward_operator)
