"""`model.layer=gated_deltanet`: the gated delta rule (Yang, Kautz and Hatamizadeh 2025).

Each head's state is a matrix that maps keys to values. At each step it decays. The value that it stores for the current
key then moves towards the new value, by the fraction beta.
"""

from pydantic import StrictBool
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.layers.pieces import Decay, RMSNorm, ShortConvolution
from lm.model.matrices import Linear
from lm.ops.norm import with_length
from lm.rnn import matrix_scan
from lm.system.fields import Count
from lm.system.validation import convert


class GatedDeltaNet(nn.Module):
    """A Gated DeltaNet layer. Its state is each head's matrix, and the convolution's last inputs.

    With `negative_eigenvalues`, beta goes up to 2, so that a step can reflect the state (Grazzi et al. 2025).
    """

    def __init__(self, width: int, heads: int = 4, negative_eigenvalues: bool = False, backend: str = "fused") -> None:
        super().__init__()
        self.heads: int = convert(Count, heads, "model.layer_args.heads")
        self.largest_beta = (
            2 if convert(StrictBool, negative_eigenvalues, "model.layer_args.negative_eigenvalues") else 1
        )
        self.backend = backend
        self.head_width = max(1, width // heads)
        inner_width = heads * self.head_width
        self.query_key_value = Linear(width, 3 * inner_width, backend)
        self.convolution = ShortConvolution(3 * inner_width, backend, bias=False)
        self._sizes = [inner_width, heads, heads]
        self.gate_beta_decay = Linear(width, sum(self._sizes), backend)
        self.decay = Decay(heads)
        self.norm = RMSNorm(self.head_width, backend)
        self.output = Linear(inner_width, width, backend)
        self.mixing_products = 3 * inner_width * self.head_width  # multiply-adds per token in the recurrence

    def initial_state(self, batch: int) -> LayerState:
        matrices = self.norm.weight.new_zeros(batch, self.heads, self.head_width, self.head_width)
        return matrices, self.convolution.initial_state(batch)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        matrices, earlier = state
        fused = self.backend == "fused"
        convolved, earlier = self.convolution(self.query_key_value(x), earlier)
        q, k, v = convolved.chunk(3, dim=2)
        q = with_length(q, self.head_width, self.head_width**-0.5, fused)
        k = with_length(k, self.head_width, 1.0, fused)
        q, k, v = (each.unflatten(2, (self.heads, self.head_width)) for each in (q, k, v))
        gate, beta, step = self.gate_beta_decay(x).to(matrices.dtype).split(self._sizes, dim=2)
        _, log_decay = self.decay(step)
        read, matrices = matrix_scan(q, k, v, log_decay, self.largest_beta * beta.sigmoid(), matrices, self.backend)
        return self.output(self.norm(read.flatten(2), gate)), (matrices, earlier)
