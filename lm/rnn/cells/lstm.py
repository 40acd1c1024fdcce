"""The LSTM, with PyTorch's order of gates."""

import functools

from lm.rnn.activations import ACTIVATIONS, USUAL
from lm.rnn.definition import DefinedCell, Tensors, define_cell


@functools.cache
def lstm_with(gate_activation: str, cell_activation: str) -> DefinedCell:
    gate = ACTIVATIONS[gate_activation]
    squash = ACTIVATIONS[cell_activation]
    is_usual = (gate_activation, cell_activation) == USUAL

    @define_cell(gates=4, states=2, forget_gate=1, torch_mode="LSTM" if is_usual else None)
    def lstm(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
        i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
        _, c = state
        c = gate(f) * c + gate(i) * squash(g)
        return gate(o) * squash(c), c

    return lstm


lstm = lstm_with(*USUAL)
