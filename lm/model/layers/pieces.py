"""The small modules that the layers with a matrix for a state share, and that the blocks use too."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.ops.convolution import TAPS, convolve
from lm.ops.norm import Norm, gated_norm

_SHORTEST_STEP = 0.001
_LONGEST_STEP = 0.1
_FASTEST_RATE = 16


class RMSNorm(nn.Module):
    """Normalises each group of `width` values. With a gate, it multiplies by its SiLU after that, or else first."""

    def __init__(self, width: int, backend: str, epsilon: float = 1e-6, gate_first: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.norm = Norm(width, epsilon, gate_first=gate_first)
        self.fused = backend == "fused"

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return gated_norm(x, gate, self.weight, self.norm, self.fused)


class ShortConvolution(nn.Module):
    """Gives the SiLU of a weighted sum of each channel's last four inputs. Its state is the three before the window."""

    def __init__(self, channels: int, backend: str, bias: bool) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.empty(TAPS, 1, channels).uniform_(-(TAPS**-0.5), TAPS**-0.5))
        self.bias = nn.Parameter(torch.zeros(channels)) if bias else None
        self.fused = backend == "fused"

    def initial_state(self, batch: int) -> Tensor:
        return self.taps.new_zeros(batch, TAPS - 1, self.taps.shape[2])

    def forward(self, x: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        return convolve(x, earlier, self.taps.squeeze(1), self.bias, self.fused)


class Decay(nn.Module):
    """Gives each head's step size, softplus(x + bias), and its log-decay, which is minus that times the head's rate.

    The first step sizes and rates are drawn as in Mamba-2.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        steps = torch.empty(heads).uniform_(math.log(_SHORTEST_STEP), math.log(_LONGEST_STEP)).exp()
        self.bias = nn.Parameter(steps.expm1().log())
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, _FASTEST_RATE).log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        step = F.softplus(x + self.bias)
        return step, step * -self.log_rate.exp()
