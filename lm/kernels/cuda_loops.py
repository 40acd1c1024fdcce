"""Tells which of a GPU's two time loops a layer takes. lm/rnn/backends/loop_choice.py fills `chosen`."""

import contextlib
import functools
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import torch

from lm.kernels import abi
from lm.kernels.library import Library

GENERAL = "general"
PERSISTENT = "persistent"


class LoopShape(NamedTuple):
    """Everything that the choice of a time loop depends on. The number of steps does not affect the choice."""

    kernels: Library  # the cell's own library
    device: torch.device
    precision: int
    batch: int
    hidden: int


class _Trial(threading.local):
    loop: str | None = None


chosen: dict[LoopShape, str] = {}
_trial = _Trial()


@contextlib.contextmanager
def trying(loop: str) -> Iterator[None]:
    _trial.loop = loop
    try:
        yield
    finally:
        _trial.loop = None


def forced() -> str | None:
    setting = os.environ.get("WORDLM_PERSISTENT")
    if not setting:
        return None
    return GENERAL if setting == "0" else PERSISTENT


@functools.cache
def exchange_bytes(shape: LoopShape) -> int:
    """Returns the size of the persistent loop's workspace, or 0 if the device cannot hold that loop."""
    plan = abi.STRUCTS["Plan"](precision=shape.precision, batch=shape.batch, hidden=shape.hidden)
    shape.kernels.call("plan", plan, shape.device)
    return int(plan.exchange_bytes)


def can_be_persistent(shape: LoopShape) -> bool:
    """Returns whether the persistent loop can run this shape.

    The device must hold the loop. For float32, torch must also allow TF32, since tensor cores read float32 as TF32.
    """
    if abi.PRECISIONS[shape.precision] == torch.float32 and torch.backends.cuda.matmul.fp32_precision != "tf32":
        return False
    return exchange_bytes(shape) > 0


def loop_for(shape: LoopShape) -> str:
    wanted = _trial.loop or forced() or chosen.get(shape)
    return PERSISTENT if wanted == PERSISTENT and can_be_persistent(shape) else GENERAL
