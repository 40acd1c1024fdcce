"""`model.layer=mamba2`: a selective state space with one decay for each head (Dao and Gu 2024).

The paper's C and B are the query and the key, which all heads share. Its x, times the step size, is the value.
"""

import torch
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.layers.pieces import Decay, RMSNorm, ShortConvolution
from lm.model.matrices import Linear
from lm.rnn import matrix_scan
from lm.system.fields import Count
from lm.system.validation import convert


class Mamba2(nn.Module):
    """A Mamba-2 layer. Its state is each head's matrix, and the convolution's last inputs.

    Its inner width is `expand` times `width`.
    """

    def __init__(
        self, width: int, heads: int = 4, state_size: int = 64, expand: int = 2, backend: str = "fused"
    ) -> None:
        super().__init__()
        self.heads: int = convert(Count, heads, "model.layer_args.heads")
        self.state_size: int = convert(Count, state_size, "model.layer_args.state_size")
        self.backend = backend
        self.head_width: int = max(1, convert(Count, expand, "model.layer_args.expand") * width // heads)
        inner_width = heads * self.head_width
        self._sizes = [inner_width, state_size, state_size]
        self.value_key_query = Linear(width, sum(self._sizes), backend)
        self.convolution = ShortConvolution(sum(self._sizes), backend, bias=True)
        self.gate_step = Linear(width, inner_width + heads, backend)
        self.decay = Decay(heads)
        self.skip = nn.Parameter(torch.ones(heads))
        self.norm = RMSNorm(inner_width, backend, epsilon=1e-5, gate_first=True)
        self.output = Linear(inner_width, width, backend)
        self.mixing_products = 2 * inner_width * state_size  # multiply-adds per token in the recurrence

    def initial_state(self, batch: int) -> LayerState:
        matrices = self.skip.new_zeros(batch, self.heads, self.state_size, self.head_width)
        return matrices, self.convolution.initial_state(batch)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        matrices, earlier = state
        convolved, earlier = self.convolution(self.value_key_query(x), earlier)
        v, k, q = convolved.split(self._sizes, dim=2)
        v = v.unflatten(2, (self.heads, self.head_width))
        gate, step = self.gate_step(x).to(matrices.dtype).split([self._sizes[0], self.heads], dim=2)
        step, log_decay = self.decay(step)
        q = q[:, :, None].expand(-1, -1, self.heads, -1)
        k = k[:, :, None] * step[..., None]  # It is cheaper to scale the key than the value.
        read, matrices = matrix_scan(q, k, v, log_decay, None, matrices, self.backend)
        read = torch.addcmul(read, v, self.skip[:, None])
        return self.output(self.norm(read.flatten(2), gate)), (matrices, earlier)
