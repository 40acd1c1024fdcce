"""Stacks of layers for any cell, with PyTorch's arguments and state dicts."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence
from torch.types import Device

from lm.rnn import step_modules
from lm.rnn.backends import BACKENDS, cudnn, unrolled
from lm.rnn.base import RecurrentBase
from lm.rnn.checks import as_lengths, check_rate, check_size
from lm.rnn.definition import AnyCell, DefinedCell, ModuleCell
from lm.rnn.masks import drop_weights
from lm.rnn.naming import CellLike, find_cell
from lm.rnn.spec import Direction, ModuleDirection, Result, apart, side_by_side
from lm.rnn.stock import stock_layers
from lm.system.errors import InputError, InputTypeError


class _Start(NamedTuple):
    """The initial states and zoneout masks of a call, each with an entry for every layer and direction."""

    h: Tensor
    c: Tensor | None
    mask_h: Tensor | None
    mask_c: Tensor | None


class Layers(RecurrentBase):
    """A stack of recurrent layers. Beyond PyTorch's arguments and those of `RecurrentBase`:

    locked_dropout: one dropout mask between layers for all the steps of a call.
    weight_drop: dropout on the recurrent matrices, one mask a call.
    """

    weight_ih_l0: Tensor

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
            self._check_projection(proj_size)
        check_size("num_layers", num_layers)
        check_rate("dropout", dropout)
        check_rate("weight_drop", weight_drop)
        self.num_layers = num_layers
        self.batch_first = batch_first
        self.bidirectional = bidirectional
        self.proj_size = proj_size
        self.dropout = float(dropout)
        self.locked_dropout = locked_dropout
        self.weight_drop = float(weight_drop)
        sides = ("", "_reverse") if bidirectional else ("",)
        self._suffixes = [[f"_l{layer}{side}" for side in sides] for layer in range(num_layers)]
        for layer, suffixes in enumerate(self._suffixes):
            inputs = input_size if layer == 0 else len(sides) * self.state_widths[0]
            for suffix in suffixes:
                if isinstance(self.cell, ModuleCell):
                    self._add_module(self.cell, suffix, inputs, device, dtype)
                else:
                    self._add_weights(suffix, inputs, device, dtype)
        if isinstance(self.cell, DefinedCell):  # a one-step module has initialised its own weights
            self.reset_parameters()
        self.flatten_parameters()

    def _check_projection(self, proj_size: int) -> None:
        check_size("proj_size", proj_size)
        if proj_size >= self.hidden_size:
            raise ValueError(f"proj_size has to be smaller than hidden_size, {self.hidden_size}; got {proj_size}")
        if self.cell.reads_h:
            raise ValueError(
                f"proj_size is for cells that see h only through the recurrent matrix, unlike {self.cell.name}; "
                "put a torch.nn.Linear after the layer"
            )
        if self.backend == "cudnn":
            cudnn.check_projection(self.cell)

    def _add_module(
        self, cell: ModuleCell, suffix: str, inputs: int, device: Device, dtype: torch.dtype | None
    ) -> None:
        if not self.recurrent_bias:
            raise ValueError(f"{cell.name} is a one-step module, with its own biases; drop bias= and recurrent_bias=")
        module = cell.build(inputs, self.hidden_size).to(device=device, dtype=dtype)
        if self.weight_drop:
            step_modules.check_weight_drop(cell, inputs, self.hidden_size)
        self.add_module(f"cell{suffix}", module)

    def reset_parameters(self) -> None:
        if isinstance(self.cell, DefinedCell):
            return super().reset_parameters()
        for layer, suffixes in enumerate(self._suffixes):
            inputs = self.input_size if layer == 0 else len(suffixes) * self.hidden_size
            for suffix in suffixes:
                fresh = self.cell.build(inputs, self.hidden_size)
                self.get_submodule(f"cell{suffix}").load_state_dict(fresh.state_dict())

    @torch.no_grad()
    def add_forget_bias(self, amount: float) -> None:
        """Adds to the input bias of the cell's `forget_gate`, in every layer."""
        gate = self.cell.forget_gate
        if gate is None or not self.bias:
            raise ValueError(f"a forget bias needs bias=True and a cell with a forget_gate, unlike {self.cell.name}")
        for name, bias in self.named_parameters():
            if name.startswith("bias_ih"):
                bias.view(-1, self.hidden_size)[gate] += amount

    def to_torch(self) -> nn.Module:
        """Returns PyTorch's own layer with a copy of the weights. That layer has no weight drop or locked dropout."""
        return stock_layers(
            self,
            self.proj_size,
            num_layers=self.num_layers,
            bias=self.bias,
            batch_first=self.batch_first,
            dropout=self.dropout if self.num_layers > 1 else 0.0,
            bidirectional=self.bidirectional,
        )

    @property
    def all_weights(self) -> list[list[Tensor]]:
        return [self._present_weights(suffix) for layer in self._suffixes for suffix in layer]

    def _present_weights(self, suffix: str) -> list[Tensor]:
        if isinstance(self.cell, ModuleCell):
            return list(self.get_submodule(f"cell{suffix}").parameters())
        return [weight for weight in self.weights_of(suffix).values() if weight is not None]

    def flatten_parameters(self) -> None:
        """Lays the weights out as cuDNN wants them. Other backends and devices need nothing."""
        if self.backend != "cudnn" or self.bias != self.recurrent_bias:
            return
        assert isinstance(self.cell, DefinedCell)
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
        mask_h: Tensor | None = None,
        mask_c: Tensor | None = None,
    ) -> tuple[Any, Any]:
        """Returns (output, state), as PyTorch's layers do.

        lengths: one for each sequence, in any order. Later steps keep the state and output zero.
        mask_h, mask_c: zoneout masks to use instead of drawing them, 1 where the old value stays.
            Their shape is [num_layers * directions, steps, batch, width], whatever the input's layout.
        """
        if isinstance(input, PackedSequence):
            if lengths is not None:
                raise InputError("lengths: expected None, since a PackedSequence carries its own")
            x, lengths = pad_packed_sequence(input)
        elif not isinstance(input, Tensor):
            raise InputTypeError(f"input: expected a tensor or a PackedSequence, got {type(input).__name__}")
        else:
            x = input
        if x.dim() not in (2, 3):
            raise InputError(f"input: expected 2 or 3 dimensions, got shape {tuple(x.shape)}")
        weight = self._present_weights("_l0")[0] if isinstance(self.cell, ModuleCell) else self.weight_ih_l0
        self._check_like("input", x, (*x.shape[:-1], self.input_size), weight)
        batched = x.dim() == 3
        transposed = batched and self.batch_first and not isinstance(input, PackedSequence)
        if transposed:
            x = x.transpose(0, 1)
        if x.shape[0] == 0:
            raise InputError("input: expected at least 1 step, got 0")

        count = self.num_layers * len(self._suffixes[0])
        state = self._initial_state(hx, (count, *x.shape[1:-1]), weight)
        masks = [
            self._given_mask("mask_h", mask_h, (count, *x.shape[:-1], self.state_widths[0]), weight),
            self._given_mask("mask_c", mask_c, (count, *x.shape[:-1], self.hidden_size), weight),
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
        return output, self.join_state(state)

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
        start = _Start(state[0], side_by_side(state[1:]), *masks)
        hs = []
        cs = []
        # cuDNN's weights are laid out for training's layers per call, so a GPU groups the layers that way always.
        size = self._layers_per_call(self.training or x.is_cuda)
        for first in range(0, self.num_layers, size):
            if first > 0 and self.training:
                x = self.masks.dropout(x, self.dropout, locked=self.locked_dropout, fused=self.backend == "fused")
            x, h, c = self._run_layers(range(first, first + size), x, start, checked_lengths)
            hs += h
            cs += c
        if longest < steps:
            x = F.pad(x, (0, 0, 0, 0, 0, steps - longest))
        others = apart(torch.stack(cs) if cs else None, self.cell.states - 1)
        return x, [torch.stack(hs), *others]

    def _run_layers(self, layers: range, x: Tensor, start: _Start, lengths: Tensor | None) -> Result:
        cell = self.cell
        sides = range(len(self._suffixes[0]))
        if isinstance(cell, ModuleCell):
            modules = [[self._module_direction(cell, layer, side, x, start) for side in sides] for layer in layers]
            return unrolled.run_modules(cell, x, modules, lengths)
        directions = [[self._direction(layer, side, x, start) for side in sides] for layer in layers]
        return BACKENDS[self.backend](cell, x, directions, lengths)

    def _direction(self, layer: int, side: int, x: Tensor, start: _Start) -> Direction:
        weights = self.weights_of(self._suffixes[layer][side])
        if self.training and self.weight_drop and weights["weight_hh"] is not None:
            weights["weight_hh"] = drop_weights(weights["weight_hh"], self.weight_drop, fused=self.backend == "fused")
        return Direction(**weights, **self._state_and_keeps(layer, side, x, start, weights["weight_ih"]))

    def _module_direction(self, cell: ModuleCell, layer: int, side: int, x: Tensor, start: _Start) -> ModuleDirection:
        module = self.get_submodule(f"cell{self._suffixes[layer][side]}")
        step = step_modules.step_function(cell, module, self.weight_drop if self.training else 0.0)
        return ModuleDirection(step, **self._state_and_keeps(layer, side, x, start, next(module.parameters())))

    def _state_and_keeps(self, layer: int, side: int, x: Tensor, start: _Start, weight: Tensor) -> dict[str, Any]:
        """Returns the fields that `Direction` and `ModuleDirection` share: the initial state and zoneout's keeps."""
        index = layer * len(self._suffixes[layer]) + side

        def keep(given: Tensor | None, rate: float, width: int) -> Tensor | float:
            return self._zoneout_keep(rate, (*x.shape[:2], width), weight) if given is None else given[index]

        return {
            "h": start.h[index],
            "c": None if start.c is None else start.c[index],
            "keep_h": keep(start.mask_h, self.zoneout_h, self.proj_size or self.hidden_size),
            "keep_c": keep(start.mask_c, self.zoneout_c, self.hidden_size),
        }

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, num_layers={self.num_layers}, bidirectional={self.bidirectional}"


def _pack_like(packed: PackedSequence, padded: Tensor, lengths: Tensor) -> PackedSequence:
    if packed.sorted_indices is not None:
        padded = padded[:, packed.sorted_indices]
        lengths = lengths[packed.sorted_indices.cpu()]
    return packed._replace(data=pack_padded_sequence(padded, lengths).data)


class Recurrent(Layers):
    """Runs layers of any cell, and otherwise takes `LSTM`'s arguments. The state is always a tuple, h first."""

    def __init__(self, cell: CellLike, input_size: int, hidden_size: int, *args: Any, **options: Any) -> None:
        super().__init__(input_size, hidden_size, *args, cell=find_cell(cell), **options)

    def split_state(self, state: Any) -> list[Tensor]:
        return self._split_tuple(state)

    def join_state(self, parts: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(parts)

    def extra_repr(self) -> str:
        return f"{self.cell.name}, {super().extra_repr()}"


class LSTM(Layers):
    """A drop-in `torch.nn.LSTM`. The state is (h, c)."""

    kind = "lstm"


class GRU(Layers):
    """A drop-in `torch.nn.GRU`. The state is h."""

    kind = "gru"


def layers_of(cell: AnyCell, input_size: int, hidden_size: int, num_layers: int, **options: Any) -> Layers:
    """Builds an `LSTM` or a `GRU` for those two cells, and a `Recurrent` for any other."""
    for layers in (LSTM, GRU):
        if cell is find_cell(layers.kind):
            return layers(input_size, hidden_size, num_layers, **options)
    return Recurrent(cell, input_size, hidden_size, num_layers, **options)
