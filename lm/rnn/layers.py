"""LSTM and GRU layers with PyTorch's arguments and state dicts."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.types import Device

from lm.rnn.backends import BACKENDS, cudnn
from lm.rnn.base import Recurrent
from lm.rnn.checks import as_lengths, check_rate, check_size
from lm.rnn.masks import drop_weights
from lm.rnn.spec import Direction


class Layers(Recurrent):
    """A stack of recurrent layers. Beyond PyTorch's arguments and those of `Recurrent`:

    locked_dropout: one dropout mask between layers for all the steps of a call.
    weight_drop: dropout on the recurrent matrices, one mask a call.
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        locked_dropout: bool = False,
        weight_drop: float = 0.0,
        **options: Any,
    ) -> None:
        super().__init__(input_size, hidden_size, bias, **options)
        if proj_size:
            raise ValueError("proj_size is not supported; put a torch.nn.Linear after the layer")
        check_size("num_layers", num_layers)
        check_rate("dropout", dropout)
        check_rate("weight_drop", weight_drop)
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.bidirectional = bidirectional
        self.proj_size = 0
        self.dropout = float(dropout)
        self.locked_dropout = locked_dropout
        self.weight_drop = float(weight_drop)
        sides = ("", "_reverse") if bidirectional else ("",)
        self._suffixes = [[f"_l{layer}{side}" for side in sides] for layer in range(num_layers)]
        for layer, suffixes in enumerate(self._suffixes):
            inputs = input_size if layer == 0 else len(sides) * hidden_size
            for suffix in suffixes:
                self._add_weights(suffix, inputs, device, dtype)
        self.reset_parameters()
        self.flatten_parameters()

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [self._present_weights(suffix) for layer in self._suffixes for suffix in layer]

    def _present_weights(self, suffix: str) -> list[Tensor]:
        return [weight for weight in self._weights(suffix) if weight is not None]

    def flatten_parameters(self) -> None:
        """Lays the weights out as cuDNN wants them. Other backends and devices need nothing."""
        if self.backend != "cudnn" or self.bias != self.recurrent_bias:
            return
        size = self._layers_per_call(training=True)
        for first in range(0, self.num_layers, size):
            suffixes = [suffix for layer in self._suffixes[first : first + size] for suffix in layer]
            weights = [weight for suffix in suffixes for weight in self._present_weights(suffix)]
            cudnn.flatten(self.cell, weights, size, self.bidirectional)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        super()._apply(fn, recurse)
        self.flatten_parameters()
        return self

    def _layers_per_call(self, training: bool) -> int:
        return 1 if training and self.dropout else self.num_layers

    def forward(
        self,
        input: Tensor | PackedSequence,
        hx: Any = None,
        lengths: Tensor | Sequence[int] | None = None,
        *,
        mask_h: Tensor | None = None,
        mask_c: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Returns (output, state), as PyTorch's layers do.

        lengths: one for each sequence, in any order. Later steps keep the state and output zero.
        mask_h, mask_c: zoneout masks to use instead of drawing them, 1 where the old value stays.
            Their shape is [num_layers * directions, steps, batch, hidden], whatever the input's layout.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise ValueError("lengths: expected None, since a PackedSequence carries its own")
            x, lengths = pad_packed_sequence(input)
        elif not isinstance(input, Tensor):
            raise TypeError(f"input: expected a tensor or a PackedSequence, got {type(input).__name__}")
        else:
            x = input
        if x.dim() not in (2, 3):
            raise ValueError(f"input: expected 2 or 3 dimensions, got shape {tuple(x.shape)}")
        weight = self._weights("_l0")[0]
        self._check_like("input", x, (*x.shape[:-1], self.input_size), weight)
        batched = x.dim() == 3
        transposed = batched and self.batch_first and not isinstance(input, PackedSequence)
        if transposed:
            x = x.transpose(0, 1)
        if x.shape[0] == 0:
            raise ValueError("input: expected at least 1 step, got 0")

        count = self.num_layers * len(self._suffixes[0])
        state_shape = (count, *x.shape[1:-1], self.hidden_size)
        state = self._initial_state(hx, state_shape, weight)
        mask_shape = (count, *x.shape[:-1], self.hidden_size)
        masks = [
            self._given_mask("mask_h", mask_h, mask_shape, weight),
            self._given_mask("mask_c", mask_c, mask_shape, weight),
        ]
        if not batched:
            x = x.unsqueeze(1)
            state = [part.unsqueeze(1) for part in state]
            masks = [None if mask is None else mask.unsqueeze(2) for mask in masks]

        output: Tensor | PackedSequence
        output, state = self._run(x, state, lengths, masks)

        if isinstance(input, PackedSequence):
            output = _pack_like(input, output, torch.as_tensor(lengths))
        elif not batched:
            output = output.squeeze(1)
            state = [part.squeeze(1) for part in state]
        elif transposed:
            output = output.transpose(0, 1)
        if self.kind == "lstm":
            return output, tuple(state)
        return output, state[0]

    def _run(
        self, x: Tensor, state: list[Tensor], lengths: Tensor | Sequence[int] | None, masks: list[Tensor | None]
    ) -> tuple[Tensor, list[Tensor]]:
        steps, batch, _ = x.shape
        checked_lengths = None
        longest = steps
        if lengths is not None:
            checked_lengths, longest = as_lengths(lengths, steps, batch)
        if longest < steps:
            x = x[:longest]
            masks = [None if mask is None else mask[:, :longest] for mask in masks]
        hs = []
        cs = []
        # cuDNN's weights are laid out for the calls of training, so a GPU keeps to those.
        size = self._layers_per_call(self.training or x.is_cuda)
        for first in range(0, self.num_layers, size):
            if first > 0 and self.training:
                x = self.masks.dropout(x, self.dropout, locked=self.locked_dropout, fused=self.backend == "fused")
            layers = [self._directions(layer, x, state, masks) for layer in range(first, first + size)]
            x, h, c = BACKENDS[self.backend](self.cell, x, layers, checked_lengths)
            hs += h
            cs += c
        if longest < steps:
            x = F.pad(x, (0, 0, 0, 0, 0, steps - longest))
        return x, [torch.stack(states) for states in (hs, cs) if states]

    def _directions(self, layer: int, x: Tensor, state: list[Tensor], masks: list[Tensor | None]) -> list[Direction]:
        mask_h, mask_c = masks
        mask_shape = (*x.shape[:2], self.hidden_size)
        directions = []
        for side, suffix in enumerate(self._suffixes[layer]):
            index = layer * len(self._suffixes[layer]) + side
            weight_ih, weight_hh, bias_ih, bias_hh = self._weights(suffix)
            if self.training and self.weight_drop:
                weight_hh = drop_weights(weight_hh, self.weight_drop, fused=self.backend == "fused")
            keep_h = self._zoneout_keep(self.zoneout_h, mask_shape, weight_ih) if mask_h is None else mask_h[index]
            keep_c = self._zoneout_keep(self.zoneout_c, mask_shape, weight_ih) if mask_c is None else mask_c[index]
            h = state[0][index]
            c = state[1][index] if self.kind == "lstm" else None
            directions.append(Direction(weight_ih, weight_hh, bias_ih, bias_hh, h, c, keep_h, keep_c))
        return directions

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_layers={self.num_layers}, bidirectional={self.bidirectional}"


def _pack_like(packed: PackedSequence, padded: Tensor, lengths: Tensor) -> PackedSequence:
    if packed.sorted_indices is not None:
        padded = padded[:, packed.sorted_indices]
        lengths = lengths[packed.sorted_indices.cpu()]
    return packed._replace(data=pack_padded_sequence(padded, lengths).data)


class LSTM(Layers):
    """A drop-in `torch.nn.LSTM`. The state is (h, c)."""

    kind = "lstm"


class GRU(Layers):
    """A drop-in `torch.nn.GRU`. The state is h."""

    kind = "gru"
