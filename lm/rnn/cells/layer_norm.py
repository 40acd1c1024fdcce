"""The layer-normalised LSTM (Ba, Kiros and Hinton 2016). It mixes units, so it is a one-step module."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.rnn.definition import Tensors


class LayerNormLSTM(nn.Module):
    states = 2

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        bound = hidden_size**-0.5
        width = 4 * hidden_size
        self.weight_ih = nn.Parameter(torch.empty(width, input_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(width, hidden_size).uniform_(-bound, bound))
        # Each is stored as gain - 1, so that a recipe's small initial weights and its weight decay both suit it.
        self.gain_ih = nn.Parameter(torch.zeros(width))
        self.gain_hh = nn.Parameter(torch.zeros(width))
        self.gain_c = nn.Parameter(torch.zeros(hidden_size))
        self.bias = nn.Parameter(torch.zeros(width))
        self.bias_c = nn.Parameter(torch.zeros(hidden_size))

    def forward(self, x: Tensor, state: Tensors) -> Tensors:
        h, c = state
        from_x = _normalise(F.linear(x, self.weight_ih), self.gain_ih)
        from_h = _normalise(F.linear(h, self.weight_hh), self.gain_hh)
        i, f, g, o = (from_x + from_h + self.bias).chunk(4, dim=1)
        c = torch.sigmoid(f) * c + torch.sigmoid(i) * torch.tanh(g)
        return torch.sigmoid(o) * torch.tanh(_normalise(c, self.gain_c) + self.bias_c), c


def _normalise(values: Tensor, gain: Tensor) -> Tensor:
    return F.layer_norm(values, gain.shape) * (1 + gain)


layer_norm = LayerNormLSTM
