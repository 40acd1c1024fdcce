"""The quasi-recurrent network (Bradbury et al. 2017), with filters of width 1 and fo-pooling."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=3, states=2, recurrent=False, forget_gate=1)
def qrnn(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    z, f, o = x
    _, c = state
    keep = torch.sigmoid(f)
    c = keep * c + (1 - keep) * torch.tanh(z)
    return torch.sigmoid(o) * c, c
