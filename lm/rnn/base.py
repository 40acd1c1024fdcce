"""What layers and cells share: their options, their parameters and the checks of their inputs."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.types import Device

from lm.kernels.abi import is_autocast
from lm.kernels.checks import check_tensor
from lm.rnn.activations import ACTIVATIONS, USUAL
from lm.rnn.backends import BACKENDS, check_support
from lm.rnn.cells.gru import gru_with
from lm.rnn.cells.lstm import lstm_with
from lm.rnn.checks import check_choice, check_rate, check_size
from lm.rnn.definition import AnyCell, DefinedCell
from lm.rnn.masks import Masks
from lm.system.errors import CellError, InputTypeError, first_line

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh", "weight_hr", "vectors")  # in PyTorch's order
CELLS_WITH_ACTIVATIONS = {"lstm": lstm_with, "gru": gru_with}


class RecurrentBase(nn.Module):
    kind: ClassVar[str]  # a key of `CELLS_WITH_ACTIVATIONS`, in a class that is not given its cell
    proj_size = 0

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        *,
        cell: AnyCell | None = None,
        backend: str = "fused",
        recurrent_bias: bool = True,
        zoneout_h: float = 0.0,
        zoneout_c: float = 0.0,
        gate_activation: str = "sigmoid",
        cell_activation: str = "tanh",
        **unsupported: object,
    ) -> None:
        super().__init__()
        if unsupported:
            raise TypeError(f"{type(self).__name__} does not support the argument {', '.join(unsupported)}")
        check_size("input_size", input_size)
        check_size("hidden_size", hidden_size)
        check_choice("backend", backend, BACKENDS)
        check_rate("zoneout_h", zoneout_h)
        check_rate("zoneout_c", zoneout_c)
        check_choice("gate_activation", gate_activation, ACTIVATIONS)
        check_choice("cell_activation", cell_activation, ACTIVATIONS)
        if cell is None:
            cell = CELLS_WITH_ACTIVATIONS[self.kind](gate_activation, cell_activation)
        elif (gate_activation, cell_activation) != USUAL:
            raise ValueError("gate_activation and cell_activation are for LSTM and GRU; write them into your cell")
        if zoneout_c and cell.states == 1:
            raise ValueError(f"{cell.name} has no c, so it does not support zoneout_c; use zoneout_h")
        check_support(backend, cell, bool(zoneout_h or zoneout_c))
        self.cell = cell
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bool(bias)
        self.recurrent_bias = bool(bias and recurrent_bias)
        self.backend = backend
        self.zoneout_h = float(zoneout_h)
        self.zoneout_c = float(zoneout_c)
        self.masks = Masks()

    @property
    def state_widths(self) -> list[int]:
        """The width of each state, h first."""
        return [self.proj_size or self.hidden_size] + [self.hidden_size] * (self.cell.states - 1)

    def _add_weights(self, suffix: str, inputs: int, device: Device, dtype: torch.dtype | None) -> None:
        cell = self.cell
        assert isinstance(cell, DefinedCell)
        width = cell.gates * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (width, inputs)}
        if cell.recurrent:
            shapes["weight_hh"] = (width, self.state_widths[0])
        if self.bias:
            shapes["bias_ih"] = (width,)
        if self.recurrent_bias and cell.recurrent:
            shapes["bias_hh"] = (width,)
        if self.proj_size:
            shapes["weight_hr"] = (self.proj_size, self.hidden_size)
        if cell.vectors:
            shapes["vectors"] = (cell.vectors, self.hidden_size)
        for name, shape in shapes.items():
            parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name + suffix, parameter)

    def weights_of(self, suffix: str) -> dict[str, Any]:
        """Returns one layer and direction's weights by name, with None for any that the cell or the options lack."""
        return {name: getattr(self, name + suffix, None) for name in WEIGHT_NAMES}

    def reset_parameters(self) -> None:
        """Initialises the weights as PyTorch does, with the same random draws."""
        bound = 1 / math.sqrt(self.hidden_size)
        for name, parameter in self.named_parameters():
            if name.startswith("vectors"):
                nn.init.zeros_(parameter)
            else:
                nn.init.uniform_(parameter, -bound, bound)
        self.initialise_vectors()

    @torch.no_grad()
    def initialise_vectors(self) -> None:
        """Applies the cell's `init`, if it has one. The draws that follow are the same with it and without."""
        if not isinstance(self.cell, DefinedCell) or self.cell.init is None:
            return
        for name, vectors in self.named_parameters():
            if not name.startswith("vectors") or vectors.is_meta:
                continue
            try:
                with torch.random.fork_rng(devices=[]):
                    values = self.cell.init(vectors.zero_())
                if isinstance(values, Tensor) and values.untyped_storage() is not vectors.untyped_storage():
                    vectors.copy_(values)
            except Exception as error:  # the function is anyone's
                raise CellError(
                    f"the init of {self.cell.name} raised {first_line(error)}; "
                    "it must take the vectors [vectors, hidden], and fill them or return their values"
                ) from error

    @staticmethod
    def _check_like(name: str, value: object, shape: Sequence[int], weight: Tensor) -> None:
        floating = isinstance(value, Tensor) and value.is_floating_point()
        any_dtype = floating and is_autocast(weight)
        check_tensor(name, value, shape, None if any_dtype else weight.dtype, weight.device)

    def split_state(self, state: Any) -> list[Tensor]:
        """Splits a state, in the form that this class takes and returns, into a list of its parts.

        As in PyTorch's classes, a state that has only h is a bare tensor and not a tuple.
        """
        return [state] if self.cell.states == 1 else self._split_tuple(state)

    def join_state(self, parts: Sequence[Tensor]) -> Any:
        return parts[0] if self.cell.states == 1 else tuple(parts)

    def _split_tuple(self, state: object) -> list[Tensor]:
        count = self.cell.states
        if isinstance(state, tuple | list) and len(state) == count:
            return list(state)
        expected = "a pair (h, c)" if count == 2 else f"a tuple of {count}, h first"
        got = f"{len(state)} parts" if isinstance(state, tuple | list) else type(state).__name__
        raise InputTypeError(f"state: expected {expected}, got {got}")

    def _initial_state(self, state: Any, leading: Sequence[int], weight: Tensor) -> list[Tensor]:
        """Returns the checked parts of `state`, or zeros if it is None. Each has the shape [*leading, its width]."""
        shapes = [(*leading, width) for width in self.state_widths]
        if state is None:
            return [weight.new_zeros(shape) for shape in shapes]
        parts = self.split_state(state)
        for number, (part, shape) in enumerate(zip(parts, shapes, strict=True)):
            name = "hc"[number] if number < 2 else f"state[{number}]"
            self._check_like(name, part, shape, weight)
        return parts

    def _given_mask(self, name: str, mask: Tensor | None, shape: Sequence[int], weight: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if name == "mask_c" and self.cell.states == 1:
            raise ValueError(f"{self.cell.name} has no c, so it does not support mask_c; use mask_h")
        check_tensor(name, mask, shape, None, weight.device)
        return mask.detach().to(weight.dtype)

    def _zoneout_keep(self, rate: float, shape: Sequence[int], weight: Tensor) -> Tensor | float:
        """Returns zoneout's mask in training. In evaluation, or for a rate of 0 or 1, returns the rate instead."""
        if self.training and 0 < rate < 1:
            return self.masks.chosen(shape, rate, weight)
        return rate

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, backend={self.backend!r}"
