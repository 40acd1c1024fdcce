"""The blocks that wrap a layer.

`Block` is a residual block with an optional convolution and MLP. `BareBlock` is for `model.block=none`.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from lm.model.architecture import Architecture
from lm.model.layers import LayerState
from lm.model.layers.pieces import RMSNorm
from lm.model.matrices import Linear
from lm.ops.norm import gated


def new_norm(shape: Architecture, backend: str) -> nn.Module:
    if shape.block == "none":
        return nn.Identity()
    return RMSNorm(shape.input_width, backend) if shape.norm == "rms" else nn.LayerNorm(shape.input_width, bias=False)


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
    """Normalises, projects up, applies GELU or SwiGLU, and projects down. The last projection starts at zero."""

    def __init__(self, shape: Architecture, inner_width: int, backend: str) -> None:
        super().__init__()
        self.norm = new_norm(shape, backend)
        self.up = Linear(shape.input_width, inner_width, backend)
        self.gate = Linear(shape.input_width, inner_width, backend) if shape.mlp_kind == "swiglu" else None
        self.down = Linear(inner_width, shape.input_width, backend, bound=0)

    def forward(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        inner = nn.functional.gelu(self.up(x)) if self.gate is None else gated(self.up(x), self.gate(x), self.up.fused)
        result: Tensor = self.down(inner)
        return result


class Block(nn.Module):
    """Adds layer(convolution(norm(x))) to the stream x, and then mlp(norm(x)). The convolution's state comes last."""

    def __init__(self, layer: nn.Module, shape: Architecture, backend: str) -> None:
        super().__init__()
        mlp_width = round(shape.mlp * shape.input_width)
        self.norm = new_norm(shape, backend)
        self.convolution = CausalConvolution(shape.input_width, shape.conv) if shape.conv else None
        self.layer = layer
        self.mlp = MLP(shape, mlp_width, backend) if mlp_width else None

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


class BareBlock(nn.Module):
    """Wraps a layer without adding a norm or a residual connection. It has the same methods as `Block`."""

    def __init__(self, layer: nn.Module, is_first: bool) -> None:
        super().__init__()
        self.layer = layer
        self._is_first = is_first

    def initial_state(self, batch: int) -> LayerState:
        return tuple(self.layer.initial_state(batch))  # type: ignore[operator]

    def forward(self, x: Tensor, state: LayerState, drop: Callable[[Tensor], Tensor]) -> tuple[Tensor, LayerState]:
        """Returns the output and the next state. `drop` is the dropout on the input, which the first layer skips."""
        output, state = self.layer(x if self._is_first else drop(x), state)
        return output, tuple(state)
