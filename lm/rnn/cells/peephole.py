"""The LSTM with peepholes (Gers and Schmidhuber 2000): i and f see the old c, and o sees the new one."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=4, states=2, vectors=3, forget_gate=1)
def peephole(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    _, c = state
    peep_i, peep_f, peep_o = v
    c = torch.sigmoid(f + peep_f * c) * c + torch.sigmoid(i + peep_i * c) * torch.tanh(g)
    return torch.sigmoid(o + peep_o * c) * torch.tanh(c), c
