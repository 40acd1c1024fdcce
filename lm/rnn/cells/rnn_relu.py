"""Elman's network with a ReLU, as `torch.nn.RNN` has it."""

import torch

from lm.rnn.definition import Tensors, define_cell


@define_cell(gates=1, states=1, torch_mode="RNN_RELU")
def rnn_relu(x: Tensors, r: Tensors, state: Tensors, v: Tensors) -> Tensors:
    return (torch.relu(x[0] + r[0]),)
