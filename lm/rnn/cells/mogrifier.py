"""The Mogrifier LSTM (Melis, Kočiský and Blunsom 2020): before the LSTM's step, x and h gate each other in turn."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.rnn.cells.lstm import lstm
from lm.rnn.definition import Tensors


class Mogrifier(nn.Module):
    states = 2

    def __init__(self, input_size: int, hidden_size: int, rounds: int = 5, rank: int = 84) -> None:
        super().__init__()
        bound = hidden_size**-0.5
        width = 4 * hidden_size
        self.weight_ih = nn.Parameter(torch.empty(width, input_size).uniform_(-bound, bound))
        self.weight_hh = nn.Parameter(torch.empty(width, hidden_size).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(width).uniform_(-bound, bound))
        rank = min(rank, input_size, hidden_size)
        self.rounds = nn.ModuleList()
        for number in range(rounds):
            reads, gates = (hidden_size, input_size) if number % 2 == 0 else (input_size, hidden_size)
            self.rounds.append(nn.Sequential(nn.Linear(reads, rank, bias=False), nn.Linear(rank, gates, bias=False)))

    def forward(self, x: Tensor, state: Tensors) -> Tensors:
        h, c = state
        for number, low_rank_map in enumerate(self.rounds):
            if number % 2 == 0:
                x = 2 * torch.sigmoid(low_rank_map(h)) * x
            else:
                h = 2 * torch.sigmoid(low_rank_map(x)) * h
        from_x = F.linear(x, self.weight_ih, self.bias)
        from_h = F.linear(h, self.weight_hh)
        return lstm(from_x.chunk(4, dim=1), from_h.chunk(4, dim=1), (h, c), ())


mogrifier = Mogrifier
