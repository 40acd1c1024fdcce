"""Stops a run whose loss or gradient is not finite. The update has already refused that step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from lm.system.errors import UserError

_LARGEST_NORM = torch.finfo(torch.float32).max ** 0.5  # the update needs its square


class Diverged(UserError):
    pass


class Step(NamedTuple):
    """What a training step leaves for the callbacks. The tensors stay on their device."""

    number: int
    loss: Tensor  # mean over this process's tokens
    tokens: int  # of all processes
    lr: float
    norms: Tensor | None  # by parameter, before clipping; None if float16's scaler skipped the step


def check_finite(steps: list[Step], losses: list[float], weights: list[Tensor], layers: list[str]) -> None:
    """`losses` are the steps' losses over all processes; `layers` names each weight's layer."""
    for step, loss in zip(steps, losses, strict=True):
        norms = [] if step.norms is None else step.norms.tolist()
        if math.isfinite(loss) and math.hypot(*norms) < _LARGEST_NORM:
            continue
        what = "gradient" if math.isfinite(loss) else "loss"
        raise Diverged(
            f"non-finite {what} at step {step.number} in layer {_layer_to_blame(norms, weights, layers)}; "
            "no checkpoint holds it; lower model.lr or model.clip"
        )


def check_perplexity(kind: str, perplexity: float | None, step: int) -> None:
    """A loss can be finite, and still too large to have a perplexity."""
    if perplexity is not None and not math.isfinite(perplexity):
        raise Diverged(f"diverged: non-finite {kind} perplexity at step {step}; lower model.lr or model.clip")


def _layer_to_blame(norms: list[float], weights: list[Tensor], layers: list[str]) -> str:
    """A bad weight spoils every gradient; a bad gradient spoils those further from the loss."""
    for layer, weight in zip(layers, weights, strict=True):
        if not weight.isfinite().all():
            return layer
    blamed = layers[-1]
    largest = 0.0
    for layer, norm in zip(layers, norms, strict=False):
        size = math.inf if math.isnan(norm) else norm
        if size >= largest:
            blamed = layer
            largest = size
    return blamed
