"""The GRU, in PyTorch's form: the reset gate scales the recurrent term after its product."""

import functools

from lm.rnn.activations import ACTIVATIONS, USUAL
from lm.rnn.definition import DefinedCell, Tensors, define_cell


@functools.cache
def gru_with(gate_activation: str, cell_activation: str) -> DefinedCell:
    gate = ACTIVATIONS[gate_activation]
    squash = ACTIVATIONS[cell_activation]
    is_usual = (gate_activation, cell_activation) == USUAL

    @define_cell(gates=3, states=1, forget_gate=1, torch_mode="GRU" if is_usual else None)
    def gru(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
        (h,) = state
        reset = gate(x[0] + r[0])
        keep = gate(x[1] + r[1])
        candidate = squash(x[2] + reset * r[2])
        return ((1 - keep) * candidate + keep * h,)

    return gru


gru = gru_with(*USUAL)
