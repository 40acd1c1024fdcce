"""`model.layer=attention`: causal self-attention over the last `window` positions.

Queries and keys are normalised, and turned by their position (Su et al. 2021). Each head also has a fixed penalty that
grows with distance (Press, Smith and Lewis 2022). Both depend only on how far apart two positions are.
"""

import math

import torch
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.matrices import Linear
from lm.ops.attention import Window, attend
from lm.system.fields import Count
from lm.system.validation import convert

# Every angle comes round after this many positions, so the count of positions can wrap and never loses precision.
_PERIOD = 4096
_SLOWEST_TURN = 1 / 1000  # radians a position; the fastest is 1


class Attention(nn.Module):
    """Lets each position see itself and the `window` - 1 before it.

    The state has the keys and the values of those earlier positions, 1 for each that the text has reached, and the
    count of positions so far.
    """

    turns: Tensor
    slopes: Tensor

    def __init__(self, width: int, heads: int = 4, window: int = 96, backend: str = "fused") -> None:
        super().__init__()
        self.heads: int = convert(Count, heads, "model.layer_args.heads")
        self.window: int = convert(Count, window, "model.layer_args.window")
        pairs = max(2, width // heads // 2)
        self.fused = backend == "fused"
        self.head_width = 2 * pairs
        inner_width = heads * self.head_width
        self.query_key_value = Linear(width, 3 * inner_width, backend)
        self.output = Linear(inner_width, width, backend, bound=0)
        self.log_sharpness = nn.Parameter(torch.zeros(heads))
        self.mixing_products = 2 * window * inner_width  # for each token

        turns = [round(_PERIOD / math.tau * _SLOWEST_TURN ** (pair / pairs)) for pair in range(pairs)]
        slopes = [2 ** (1 - 8 * (head + 0.5) / heads) for head in range(heads)]
        self.register_buffer("turns", torch.tensor(turns, dtype=torch.float32), persistent=False)  # in a period
        self.register_buffer("slopes", torch.tensor(slopes), persistent=False)

    def initial_state(self, batch: int) -> LayerState:
        zeros = self.log_sharpness.new_zeros
        shape = (batch, self.heads, self.window - 1, self.head_width)
        return zeros(shape), zeros(shape), zeros(batch, self.window - 1), zeros(batch, 1)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        steps, batch, _ = x.shape
        old_keys, old_values, old_reached, count = state
        projected = self.query_key_value(x).to(old_keys.dtype).unflatten(2, (3, self.heads, self.head_width))
        sharpness = self.log_sharpness.exp() * self.head_width**-0.5
        cos, sin = self._angles(count, steps)
        window = Window(projected, sharpness, self.slopes, cos, sin, old_keys, old_values, old_reached)
        mixed, keys, values = attend(window, self.fused)
        output = self.output(mixed)
        reached = torch.cat([old_reached, old_reached.new_ones(batch, steps)], dim=1)
        return output, (keys[:, :, steps:], values[:, :, steps:], reached[:, steps:], (count + steps) % _PERIOD)

    def _angles(self, count: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Returns the cosine and the sine of each step's angles: [batch, steps, head width / 2]."""
        positions = (count + torch.arange(steps, device=count.device)) % _PERIOD
        angles = (positions[..., None] * self.turns % _PERIOD) * (math.tau / _PERIOD)
        return angles.cos(), angles.sin()
