"""`model.layer=gla`: gated linear attention (Yang, Wang, Shen, Panda and Kim 2024).

Each row of a head's matrix has a decay of its own. As in the paper, keys are half as wide as values, and there is no
convolution.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.layers.pieces import RMSNorm
from lm.model.matrices import Linear
from lm.rnn import matrix_scan
from lm.system.fields import Count
from lm.system.validation import convert

_DECAY_RANK = 16
_TEMPERATURE = 16  # divides the log-decay, which keeps the decay near 1


class GatedLinearAttention(nn.Module):
    """A gated linear attention layer. Its state is one matrix for each head."""

    def __init__(self, width: int, heads: int = 4, backend: str = "fused") -> None:
        super().__init__()
        self.heads: int = convert(Count, heads, "model.layer_args.heads")
        self.backend = backend
        self.value_size = max(1, width // heads)
        self.key_size = max(1, self.value_size // 2)
        keys, values = heads * self.key_size, heads * self.value_size
        self._sizes = [keys, keys, values, values, _DECAY_RANK]
        self.projections = Linear(width, sum(self._sizes), backend)
        self.decay = Linear(_DECAY_RANK, keys, backend)
        self.decay_bias = nn.Parameter(torch.zeros(keys))
        self.gate_bias = nn.Parameter(torch.zeros(values))
        self.norm = RMSNorm(self.value_size, backend)
        self.output = Linear(values, width, backend)
        self.mixing_products = 2 * keys * self.value_size  # multiply-adds per token in the recurrence

    def initial_state(self, batch: int) -> LayerState:
        return (self.decay_bias.new_zeros(batch, self.heads, self.key_size, self.value_size),)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        (matrices,) = state
        q, k, v, gate, of_decay = self.projections(x).split(self._sizes, dim=2)
        log_decay = F.logsigmoid(self.decay(of_decay.contiguous()) + self.decay_bias) / _TEMPERATURE
        q = q * self.key_size**-0.5
        q, k, v, log_decay = (each.unflatten(2, (self.heads, -1)) for each in (q, k, v, log_decay))
        read, matrices = matrix_scan(q, k, v, log_decay, None, matrices, self.backend)
        return self.output(self.norm(read.flatten(2), gate + self.gate_bias)), (matrices,)
