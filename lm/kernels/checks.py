"""Checks of the tensors that a kernel is about to read."""

from collections.abc import Sequence

import torch
from torch import Tensor

from lm.system.errors import InputError, InputTypeError


def check_tensor(
    name: str, value: object, shape: Sequence[int], dtype: torch.dtype | None, device: torch.device
) -> None:
    """Raises an error unless `value` is a tensor of this shape, dtype and device. A `dtype` of None accepts any."""
    if not isinstance(value, Tensor):
        raise InputTypeError(f"{name}: expected a tensor, got {type(value).__name__}")
    if tuple(value.shape) != tuple(shape):
        raise InputError(f"{name}: expected shape {tuple(shape)}, got {tuple(value.shape)}")
    if dtype is not None and value.dtype != dtype:
        raise InputError(f"{name}: expected dtype {dtype}, got {value.dtype}")
    if value.device != device:
        raise InputError(f"{name}: expected device {device}, got {value.device}")


def check_length_values(lengths: Sequence[int], steps: int) -> None:
    for length in lengths:
        if not 1 <= length <= steps:
            raise InputError(f"lengths: expected values from 1 to {steps}, got {length}")
