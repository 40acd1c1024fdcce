"""`model.layer=recurrent`: a cell on the run's backend."""

import torch
from torch import Tensor, nn

from lm.model.layers import LayerState
from lm.model.matrices import Linear
from lm.rnn import Recurrent


class Stack(Recurrent):
    """Runs one or more layers of a cell. Its state has each layer's h, c and so on in turn, each [batch, width]."""

    def initial_state(self, batch: int) -> LayerState:
        zeros = next(self.parameters()).new_zeros
        return tuple(zeros(batch, width) for _ in range(self.num_layers) for width in self.state_widths)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:  # type: ignore[override]
        kinds = self.cell.states
        by_kind = tuple(torch.stack(state[kind::kinds]) for kind in range(kinds))  # each [layers, batch, width]
        x, by_kind = super().forward(x, by_kind)
        return x, tuple(part[layer] for layer in range(self.num_layers) for part in by_kind)

    def each_output(self, x: Tensor) -> list[Tensor]:
        """Returns every layer's output for x [steps, batch, inputs]. It takes single steps, to read the states."""
        state = self.initial_state(x.shape[1])
        outputs = []
        for step in x.split(1):
            _, state = self(step, state)
            outputs.append(torch.stack(state[:: self.cell.states]))
        return list(torch.stack(outputs, dim=1))


class RecurrentLayer(nn.Module):
    """Fits a cell into a residual block, with a linear map from the cell's width back to the stream's."""

    def __init__(self, stack: Stack) -> None:
        super().__init__()
        self.rnn = stack
        self.output = Linear(stack.hidden_size, stack.input_size, stack.backend)

    def initial_state(self, batch: int) -> LayerState:
        return self.rnn.initial_state(batch)

    def forward(self, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        hidden, state = self.rnn(x, state)
        return self.output(hidden), state
