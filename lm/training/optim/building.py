"""Builds the optimizer that `model.optimizer` names, and tries it before a run starts."""

import inspect
import pkgutil
import re

import torch
from torch import Tensor

from lm.ops.update import OPTIMIZERS
from lm.system.errors import UserError
from lm.system.imports import current_folder_searched
from lm.training.config import OptimizerSettings
from lm.training.optim import averaging
from lm.training.optim.fused import Optimizer


def build_optimizer(weights: list[Tensor], settings: OptimizerSettings, fused: bool) -> torch.optim.Optimizer:
    """Returns our own optimizer for `sgd` and `adamw`, and otherwise an instance of the class that is named."""
    if settings.optimizer not in OPTIMIZERS:
        return _instantiate(weights, settings)
    if settings.optimizer_args:
        raise UserError(
            f"model.optimizer={settings.optimizer} takes no model.optimizer_args; "
            "drop them, or name a class such as torch.optim.SGD"
        )
    return Optimizer(weights, settings, fused)


def imports_other_code(optimizer: str) -> bool:
    """Whether the name must come from the user, and never from a run folder or a checkpoint."""
    return optimizer not in OPTIMIZERS and re.fullmatch(r"torch\.optim\.(\w+\.)?\w+", optimizer) is None


def _instantiate(weights: list[Tensor], settings: OptimizerSettings) -> torch.optim.Optimizer:
    name = settings.optimizer
    try:
        with current_folder_searched(name):
            kind = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"cannot import model.optimizer={name} ({error}); check the name, and put its file in the current folder"
        ) from error
    if not isinstance(kind, type) or not issubclass(kind, torch.optim.Optimizer):
        raise UserError(f"model.optimizer={name} is not a torch optimizer; name a class such as torch.optim.RMSprop")
    arguments = dict(settings.optimizer_args)
    if "lr" in arguments:
        raise UserError("the schedule sets the rate, so model.optimizer_args.lr would be ignored; use model.lr")
    if "weight_decay" in inspect.signature(kind).parameters:
        arguments.setdefault("weight_decay", 0.0)  # a class's own default would add to model.weight_decay unseen
    arguments["lr"] = settings.lr
    return kind(weights, **arguments)


def try_optimizer(settings: OptimizerSettings) -> int:
    """Refuses an optimizer that cannot step. Returns how many copies of the weights it keeps as its state."""
    weights = [torch.ones(3, 2, requires_grad=True), torch.ones(3, requires_grad=True)]

    def closure() -> float:
        for weight in weights:
            weight.grad = torch.ones_like(weight)
        return 1.0

    try:
        with torch.random.fork_rng(devices=[]):
            optimizer = build_optimizer(weights, settings, fused=False)
            optimizer.step(closure)
    except UserError:
        raise
    except Exception as error:  # the class is anyone's
        raise UserError(
            f"model.optimizer={settings.optimizer} cannot train this model ({error}); "
            "change model.optimizer_args, or the optimizer"
        ) from error
    state = optimizer.state[weights[0]]
    if settings.average != "none" and averaging.AVERAGE in state:
        raise UserError(f"model.optimizer={settings.optimizer} keeps an average of its own; use model.average=none")
    return sum(isinstance(value, Tensor) and value.shape == weights[0].shape for value in state.values())
