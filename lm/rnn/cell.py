"""One LSTM step."""

from typing import Any

import torch
from torch import Tensor
from torch.types import Device

from lm.rnn.backends import BACKENDS
from lm.rnn.base import RecurrentBase
from lm.rnn.definition import DefinedCell
from lm.rnn.spec import Direction
from lm.rnn.stock import stock_cell
from lm.system.errors import InputError


class LSTMCell(RecurrentBase):
    """A drop-in `torch.nn.LSTMCell` that also takes `backend`, zoneout and the layers' other options."""

    kind = "lstm"
    cell: DefinedCell

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, **options)
        self._add_weights("", input_size, device, dtype)
        self.reset_parameters()

    def forward(
        self,
        input: Tensor,
        hx: tuple[Tensor, Tensor] | None = None,
        mask_h: Tensor | None = None,
        mask_c: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the next (h, c) for an input [batch, input_size] or [input_size]. Zoneout masks have h's shape."""
        if input.dim() not in (1, 2):
            raise InputError(f"input: expected 1 or 2 dimensions, got shape {tuple(input.shape)}")
        weights = self.weights_of("")
        weight_ih = weights["weight_ih"]
        self._check_like("input", input, (*input.shape[:-1], self.input_size), weight_ih)
        shape = (*input.shape[:-1], self.hidden_size)
        h, c = (part.reshape(-1, self.hidden_size) for part in self._initial_state(hx, shape[:-1], weight_ih))
        step_shape = (1, *h.shape)  # a sequence of one step
        keeps = []
        for name, given, rate in (("mask_h", mask_h, self.zoneout_h), ("mask_c", mask_c, self.zoneout_c)):
            mask = self._given_mask(name, given, shape, weight_ih)
            if mask is None:
                keeps.append(self._zoneout_keep(rate, step_shape, weight_ih))
            else:
                keeps.append(mask.reshape(step_shape))
        keep_h, keep_c = keeps
        direction = Direction(**weights, h=h, c=c, keep_h=keep_h, keep_c=keep_c)
        x = input.reshape(1, -1, self.input_size)
        result = BACKENDS[self.backend](self.cell, x, [[direction]], None)
        return result.h[0].view(shape), result.c[0].view(shape)

    def to_torch(self) -> torch.nn.Module:
        """Returns a `torch.nn.LSTMCell` with a copy of the weights."""
        return stock_cell(self)
