"""Stops a run whose loss or gradient is not finite. The update has already refused that step."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.system.errors import UserError
from lm.training.weights import layer_names

_LARGEST_NORM = torch.finfo(torch.float32).max ** 0.5  # the update needs its square


class Diverged(UserError):
    pass


class Step(NamedTuple):
    """What a training step leaves for the callbacks. The tensors stay on their device."""

    number: int
    loss: Tensor | None  # the mean over this process's tokens; None if a subclass computed its own
    tokens: int  # of all processes
    lr: float
    norms: Tensor | None  # of the gradients, before clipping; None if float16's scaler skipped the step
    weights: list[Tensor]  # one for each norm
    counted: int  # the tokens that are in the loss, which may be only the answers


def check_finite(step: Step, loss: float | None, module: nn.Module) -> None:
    """Raises `Diverged` unless the step's gradients, and its `loss` over all processes, are finite."""
    norms = [] if step.norms is None else step.norms.tolist()
    loss_is_finite = loss is None or math.isfinite(loss)
    if loss_is_finite and math.hypot(*norms) < _LARGEST_NORM:
        return
    what = "gradient" if loss_is_finite else "loss"
    raise Diverged(
        f"non-finite {what} at step {step.number} in layer {_layer_to_blame(norms, step.weights, module)}; "
        "no checkpoint holds it; lower model.lr or model.clip"
    )


def _layer_to_blame(norms: list[float], weights: list[Tensor], module: nn.Module) -> str:
    """Finds the cause. A bad weight spoils every gradient, and a bad gradient spoils those further from the loss."""
    layers = layer_names(module)
    for weight, layer in layers.items():
        if not weight.isfinite().all():
            return layer
    blamed = "head"
    largest = 0.0
    for weight, norm in zip(weights, norms, strict=False):
        size = math.inf if math.isnan(norm) else norm
        if size >= largest:
            blamed = layers.get(weight, blamed)
            largest = size
    return blamed
