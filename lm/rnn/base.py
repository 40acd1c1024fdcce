"""What layers and cells share: their options, their parameters and the checks of their inputs."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.types import Device

from lm.kernels.abi import ACTIVATIONS, GATES
from lm.kernels.checks import check_tensor
from lm.rnn.backends import BACKENDS, cudnn
from lm.rnn.checks import check_choice, check_rate, check_size
from lm.rnn.masks import Masks
from lm.rnn.spec import Cell

WEIGHT_NAMES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Recurrent(nn.Module):
    kind: str

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        bias: bool,
        *,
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
        if zoneout_c and self.kind == "gru":
            raise ValueError("a GRU has no c, so it does not support zoneout_c; use zoneout_h")
        self.input_size = input_size
        self.hidden_size = hidden_size
        self.bias = bool(bias)
        self.recurrent_bias = bool(bias and recurrent_bias)
        self.backend = backend
        self.zoneout_h = float(zoneout_h)
        self.zoneout_c = float(zoneout_c)
        self.cell = Cell(self.kind, gate_activation, cell_activation)
        self.masks = Masks()
        if backend == "cudnn":
            cudnn.check(self.cell, bool(zoneout_h or zoneout_c))

    def _add_weights(self, suffix: str, inputs: int, device: Device, dtype: torch.dtype | None) -> None:
        width = GATES[self.kind] * self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {"weight_ih": (width, inputs), "weight_hh": (width, self.hidden_size)}
        if self.bias:
            shapes["bias_ih"] = (width,)
        if self.recurrent_bias:
            shapes["bias_hh"] = (width,)
        for name, shape in shapes.items():
            parameter = nn.Parameter(torch.empty(shape, device=device, dtype=dtype))
            self.register_parameter(name + suffix, parameter)

    def _weights(self, suffix: str) -> list[Any]:
        """In the order of `WEIGHT_NAMES`, with None for an absent bias."""
        return [getattr(self, name + suffix, None) for name in WEIGHT_NAMES]

    def reset_parameters(self) -> None:
        """PyTorch's initialisation, draw for draw."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    @staticmethod
    def _check_like(name: str, value: object, shape: Sequence[int], weight: Tensor) -> None:
        floating = isinstance(value, Tensor) and value.is_floating_point()
        any_dtype = floating and torch.is_autocast_enabled(weight.device.type)
        check_tensor(name, value, shape, None if any_dtype else weight.dtype, weight.device)

    def _initial_state(self, state: Any, shape: Sequence[int], weight: Tensor) -> list[Tensor]:
        """[h, c], or [h] for a GRU."""
        names = ("h", "c") if self.kind == "lstm" else ("h",)
        if state is None:
            return [weight.new_zeros(tuple(shape)) for _ in names]
        if self.kind == "gru":
            parts = [state]
        elif isinstance(state, tuple | list) and len(state) == 2:
            parts = list(state)
        else:
            raise TypeError(f"state: expected a pair (h, c), got {type(state).__name__}")
        for name, part in zip(names, parts, strict=True):
            self._check_like(name, part, shape, weight)
        return parts

    def _given_mask(self, name: str, mask: Tensor | None, shape: Sequence[int], weight: Tensor) -> Tensor | None:
        if mask is None:
            return None
        if name == "mask_c" and self.kind == "gru":
            raise ValueError("a GRU has no c, so it does not support mask_c; use mask_h")
        check_tensor(name, mask, shape, None, weight.device)
        return mask.detach().to(weight.dtype)

    def _zoneout_keep(self, rate: float, shape: Sequence[int], weight: Tensor) -> Tensor | float:
        """Zoneout's mask. In evaluation the rate stands in for it."""
        if self.training and 0 < rate < 1:
            return self.masks.chosen(shape, rate, weight)
        return rate

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}, backend={self.backend!r}"
