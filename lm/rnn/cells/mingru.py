"""minGRU (Feng et al. 2024): a GRU whose gate and candidate see only the input."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=2, states=1, recurrent=False)
def mingru(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    z, candidate = x
    (h,) = state
    write = torch.sigmoid(z)
    return ((1 - write) * h + write * candidate,)
