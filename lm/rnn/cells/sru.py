"""The simple recurrent unit (Lei et al. 2018).

Its highway carries a learned map of the input, so the input may have any width. It has no scaling correction.
"""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=4, states=2, vectors=2, recurrent=False, forget_gate=1)
def sru(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    candidate, f, reset, highway = x
    _, c = state
    peep_f, peep_reset = v
    keep = torch.sigmoid(f + peep_f * c)
    show = torch.sigmoid(reset + peep_reset * c)
    c = keep * c + (1 - keep) * candidate
    return show * c + (1 - show) * highway, c
