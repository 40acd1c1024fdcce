"""The capped LSTM (Melis, Dyer and Blunsom 2018): the input gate is held to 1 - f, so c stays within ±1."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=4, states=2, forget_gate=1)
def capped(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    i, f, g, o = (a + b for a, b in zip(x, r, strict=True))
    _, c = state
    keep = torch.sigmoid(f)
    write = torch.minimum(1 - keep, torch.sigmoid(i))
    c = keep * c + write * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c
