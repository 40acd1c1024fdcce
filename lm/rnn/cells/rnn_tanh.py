"""Elman's network, as `torch.nn.RNN` has it."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=1, states=1, torch_mode="RNN_TANH")
def rnn_tanh(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    return (torch.tanh(x[0] + r[0]),)
