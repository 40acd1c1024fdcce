"""Argument checks whose messages give what was expected and what came."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from lm.kernels.checks import check_length_values
from lm.kernels.watching import is_watched
from lm.system.errors import InputError


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name}: expected one of {', '.join(choices)}, got {value!r}")


def check_size(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < 1:
        raise ValueError(f"{name}: expected a positive integer, got {value!r}")


def check_rate(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= 1:
        raise ValueError(f"{name}: expected a number from 0 to 1, got {value!r}")


def as_lengths(lengths: Tensor | Sequence[int], steps: int, batch: int) -> tuple[Tensor, int]:
    """Returns the lengths as int64, and the longest."""
    tensor = torch.as_tensor(lengths)
    if tuple(tensor.shape) != (batch,):
        raise InputError(f"lengths: expected shape ({batch},), got {tuple(tensor.shape)}")
    if tensor.dtype not in (torch.int32, torch.int64):
        raise InputError(f"lengths: expected dtype torch.int32 or torch.int64, got {tensor.dtype}")
    if is_watched(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return tensor.long(), steps  # the values cannot be read here, or would be taken for constants
    values = tensor.tolist()
    check_length_values(values, steps)
    return tensor.long(), max(values, default=steps)
