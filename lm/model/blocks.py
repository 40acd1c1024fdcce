"""`model.block=prenorm`: a residual block around any layer, with an optional convolution and MLP."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.matrices import Linear


def new_norm(width: int) -> nn.LayerNorm:
    return nn.LayerNorm(width, bias=False)


class CausalConvolution(nn.Module):
    """Adds to each channel a weighted sum of its last `taps` values. Its state is the inputs before the window."""

    def __init__(self, width: int, taps: int) -> None:
        super().__init__()
        self.taps = nn.Parameter(torch.zeros(taps, 1, width))  # the oldest first

    def initial_state(self, batch: int) -> Tensor:
        taps, _, width = self.taps.shape
        return self.taps.new_zeros(batch, taps - 1, width)

    def forward(self, x: Tensor, earlier: Tensor) -> tuple[Tensor, Tensor]:
        steps = len(x)
        inputs = torch.cat([earlier.transpose(0, 1), x])  # [taps - 1 + steps, batch, width]
        for first, tap in enumerate(self.taps):
            x = torch.addcmul(x, inputs[first : first + steps], tap)
        return x, inputs[steps:].transpose(0, 1)


class MLP(nn.Module):
    """Widens, applies GELU, and narrows again. It starts at zero."""

    def __init__(self, width: int, inner_width: int, backend: str) -> None:
        super().__init__()
        self.norm = new_norm(width)
        self.up = Linear(width, inner_width, backend)
        self.down = Linear(inner_width, width, backend, bound=0)

    def forward(self, x: Tensor) -> Tensor:
        result: Tensor = self.down(nn.functional.gelu(self.up(self.norm(x))))
        return result


class Block(nn.Module):
    """Adds layer(convolution(norm(x))) to the stream x, and then mlp(norm(x)). The convolution's state comes last."""

    def __init__(self, layer: nn.Module, width: int, taps: int, mlp_width: int, backend: str) -> None:
        super().__init__()
        self.norm = new_norm(width)
        self.convolution = CausalConvolution(width, taps) if taps else None
        self.layer = layer
        self.mlp = MLP(width, mlp_width, backend) if mlp_width else None

    def initial_state(self, batch: int) -> LayerState:
        state = tuple(self.layer.initial_state(batch))  # type: ignore[operator]
        return state if self.convolution is None else (*state, self.convolution.initial_state(batch))

    def forward(self, x: Tensor, state: LayerState, drop: Callable[[Tensor], Tensor]) -> tuple[Tensor, LayerState]:
        """Returns the stream and the next state. `drop` is the dropout on what is added to the stream."""
        inputs = self.norm(x)
        own_state: LayerState = ()
        if self.convolution is not None:
            inputs, earlier = self.convolution(inputs, state[-1])
            state = state[:-1]
            own_state = (earlier,)
        output, state = self.layer(inputs, state)
        x = x + drop(output)
        if self.mlp is not None:
            x = x + drop(self.mlp(x))
        return x, (*state, *own_state)
