"""The LSTM with coupled gates (Greff et al. 2017): the input gate is 1 - f."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=3, states=2, forget_gate=0)
def coupled(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    f, g, o = (a + b for a, b in zip(x, r, strict=True))
    _, c = state
    keep = torch.sigmoid(f)
    c = keep * c + (1 - keep) * torch.tanh(g)
    return torch.sigmoid(o) * torch.tanh(c), c
