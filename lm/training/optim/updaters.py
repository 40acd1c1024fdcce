"""An optimizer with what surrounds its step: norms, clipping, weight decay and averaging."""

import inspect
import pkgutil
import re
from typing import Protocol

import torch
from torch import Tensor

from lm.ops.update import OPTIMIZERS, gradient_norm
from lm.system.errors import UserError
from lm.system.imports import current_folder_searched
from lm.training.config import OptimizerSettings
from lm.training.optim import averaging
from lm.training.optim.fused import Optimizer, weight_decay_of


class Updater(Protocol):
    """The three methods are called in order, around Lightning's call of `optimizer.step`."""

    takes_sparse_gradients: bool

    @property
    def optimizer(self) -> torch.optim.Optimizer: ...

    def begin_step(self, average: bool) -> None: ...

    def take_gradients(self) -> None:
        """The gradients are complete, and the weights have not moved."""

    def end_step(self) -> Tensor | None:
        """Each gradient's norm before clipping. No weight has moved unless all are finite."""


class FusedUpdater:
    """`sgd` and `adamw`, which do it all within their step."""

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings, fused: bool) -> None:
        if settings.optimizer_args:
            raise UserError(
                f"model.optimizer={settings.optimizer} takes no model.optimizer_args; "
                "drop them, or name a class such as torch.optim.SGD"
            )
        self.optimizer = Optimizer(weights, settings, fused)
        self.takes_sparse_gradients = fused

    def begin_step(self, average: bool) -> None:
        self.optimizer.averaging = average
        self.optimizer.norms = None

    def take_gradients(self) -> None:
        pass

    def end_step(self) -> Tensor | None:
        return self.optimizer.norms


class TorchUpdater:
    """Any other optimizer, named by its class."""

    takes_sparse_gradients = False

    def __init__(self, weights: list[Tensor], settings: OptimizerSettings) -> None:
        self.optimizer = _instantiate(weights, settings)
        self._weights = weights
        self._settings = settings
        self._average = False
        self._norms: Tensor | None = None

    def begin_step(self, average: bool) -> None:
        self._average = average
        self._norms = None

    @torch.no_grad()
    def take_gradients(self) -> None:
        norms = torch.stack([self._norm_of(weight) for weight in self._weights])
        total = torch.linalg.vector_norm(norms)
        is_first = self._norms is None  # L-BFGS asks for the gradients several times in a step
        if is_first:
            self._norms = norms
        if not total.isfinite():
            for weight in self._weights:
                weight.grad = None  # optimizers leave such a weight alone
            return
        if self._settings.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(self._weights, self._settings.clip, total)
        if is_first and self._settings.weight_decay:
            rate = self.optimizer.param_groups[0]["lr"]
            for weight in self._weights:
                weight.mul_(1 - rate * weight_decay_of(weight, self._settings))

    @staticmethod
    def _norm_of(weight: Tensor) -> Tensor:
        return weight.new_zeros(()) if weight.grad is None else gradient_norm(weight.grad)

    def end_step(self) -> Tensor | None:
        if self._average and self._norms is not None and self._norms.isfinite().all():
            averaging.update_average(self.optimizer, self._settings)
        return self._norms


def build_updater(weights: list[Tensor], settings: OptimizerSettings, fused: bool) -> Updater:
    if settings.optimizer in OPTIMIZERS:
        return FusedUpdater(weights, settings, fused)
    return TorchUpdater(weights, settings)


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
            optimizer = build_updater(weights, settings, fused=False).optimizer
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
