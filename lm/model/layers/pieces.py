"""Small modules that Gated DeltaNet, GLA and Mamba-2 share. The residual blocks use `RMSNorm` too."""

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
    """Applies an RMS norm to each group of `width` values.

    Given a gate, it also multiplies by silu(gate). That comes after the norm, or before it with `gate_first`.
    """

    def __init__(self, width: int, backend: str, epsilon: float = 1e-6, gate_first: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.norm = Norm(width, epsilon, gate_first=gate_first)
        self.fused = backend == "fused"

    def forward(self, x: Tensor, gate: Tensor | None = None) -> Tensor:
        return gated_norm(x, gate, self.weight, self.norm, self.fused)


class ShortConvolution(nn.Module):
    """Applies a causal depthwise convolution of four taps, and then a SiLU. Its state is the last three inputs."""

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
    """Computes each head's step size, softplus(x + bias), and its log-decay, -step * rate.

    The step sizes and rates are initialised as in Mamba-2.
    """

    def __init__(self, heads: int) -> None:
        super().__init__()
        steps = torch.empty(heads).uniform_(math.log(_SHORTEST_STEP), math.log(_LONGEST_STEP)).exp()
        self.bias = nn.Parameter(steps.expm1().log())
        self.log_rate = nn.Parameter(torch.empty(heads).uniform_(1, _FASTEST_RATE).log())

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        step = F.softplus(x + self.bias)
        return step, step * -self.log_rate.exp()
