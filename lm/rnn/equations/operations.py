"""The fixed list of operations. All act on each unit by itself."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Operation(NamedTuple):
    operands: int
    compute: Callable[..., Tensor]


COMPARISONS = {
    "lt": Operation(2, operator.lt),
    "le": Operation(2, operator.le),
    "gt": Operation(2, operator.gt),
    "ge": Operation(2, operator.ge),
    "eq": Operation(2, operator.eq),
    "ne": Operation(2, operator.ne),
}

OPERATIONS = {
    "add": Operation(2, operator.add),
    "sub": Operation(2, operator.sub),
    "mul": Operation(2, operator.mul),
    "div": Operation(2, operator.truediv),
    "neg": Operation(1, operator.neg),
    "sigmoid": Operation(1, torch.sigmoid),
    "tanh": Operation(1, torch.tanh),
    "relu": Operation(1, torch.relu),
    "exp": Operation(1, torch.exp),
    "log": Operation(1, torch.log),
    "sqrt": Operation(1, torch.sqrt),
    "abs": Operation(1, torch.abs),
    "softplus": Operation(1, F.softplus),
    "logsigmoid": Operation(1, F.logsigmoid),
    "silu": Operation(1, F.silu),
    "minimum": Operation(2, torch.minimum),
    "maximum": Operation(2, torch.maximum),
    "clamp_min": Operation(2, torch.clamp_min),
    "clamp_max": Operation(2, torch.clamp_max),
    "clamp": Operation(3, torch.clamp),
    "where": Operation(3, torch.where),  # its first operand must be a comparison, which is allowed nowhere else
    **COMPARISONS,
}

CLAMPS = ("clamp_min", "clamp_max", "clamp")
