"""Converts our layers to PyTorch's own modules, for tools that accept no others, such as `jit.script`."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lm.rnn.base import RecurrentBase


def layer_class(mode: str) -> Callable[..., nn.Module]:
    """Returns the constructor of PyTorch's layer for a cell's `torch_mode`."""
    if mode.startswith("RNN_"):
        return functools.partial(nn.RNN, nonlinearity=mode.removeprefix("RNN_").lower())
    return nn.LSTM if mode == "LSTM" else nn.GRU


def stock_layers(ours: RecurrentBase, proj_size: int, **options: Any) -> nn.Module:
    """Returns PyTorch's layer with a copy of the weights of `ours`. `options` go to its constructor."""
    _check_in_torch(ours)
    mode = str(ours.cell.torch_mode)
    if proj_size:
        if mode != "LSTM":
            raise ValueError("PyTorch has proj_size only for the LSTM; keep this layer as it is")
        options["proj_size"] = proj_size
    return _with_weights_of(ours, layer_class(mode)(ours.input_size, ours.hidden_size, **options, device="meta"))


def stock_cell(ours: RecurrentBase) -> nn.Module:
    _check_in_torch(ours)
    return _with_weights_of(ours, nn.LSTMCell(ours.input_size, ours.hidden_size, ours.bias, device="meta"))


def _check_in_torch(ours: RecurrentBase) -> None:
    if ours.cell.torch_mode is None or ours.zoneout_h or ours.zoneout_c:
        raise ValueError(
            "PyTorch has only lstm, gru, rnn_tanh and rnn_relu, with their usual activations and no zoneout; "
            "use torch.export or torch.jit.trace for this layer"
        )


def _with_weights_of(ours: RecurrentBase, stock: nn.Module) -> nn.Module:
    like = next(ours.parameters())
    stock = stock.to_empty(device=like.device).to(like.dtype)
    zeros = {name: torch.zeros_like(weight) for name, weight in stock.state_dict().items()}  # for an absent bias_hh
    stock.load_state_dict(zeros | ours.state_dict())
    return stock.train(ours.training)
