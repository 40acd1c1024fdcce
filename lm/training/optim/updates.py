"""What the recipe adds to an optimizer's step: the rate, clipping, weight decay and the average of the weights."""

import dataclasses
from typing import Any, NamedTuple

import torch
from pytorch_lightning import LightningModule, Trainer
from torch import Tensor

from lm.ops.update import gradient_norm
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import Recipe
from lm.training.ledger import Ledger
from lm.training.optim import averaging
from lm.training.optim.building import build_optimizer, imports_other_code
from lm.training.optim.fused import Optimizer, weight_decay_of
from lm.training.optim.schedule import learning_rate
from lm.training.weights import trainable_weights, weights_of

_SCHEDULED_RATE = "scheduled_lr"  # in the first group of parameters: the rate that the schedule last gave
_SHARE_OF_RATE = "share_of_lr"  # a group's ratio to the schedule, kept while the schedule is at zero


class TakenStep(NamedTuple):
    rate: float
    norms: Tensor | None  # of the gradients, before clipping
    weights: list[Tensor]  # one for each norm


class Updates:
    """Applies the recipe. `model.clip` applies to any optimizer, and the rest only to the recipe's own."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe
        self.may_import_optimizer = True  # false if a checkpoint chose the recipe
        self._rates: list[float] | None = None  # of each group, before any scaling, while a step is being taken
        self._norms: Tensor | None = None
        self._weights_with_norms: list[Tensor] = []
        self._has_decayed = False
        self.resumed_groups: list[list[list[Tensor | None]]] = []  # the weights of each saved optimizer's groups
        self.forget_optimizer()

    def forget_optimizer(self) -> None:
        self.optimizer: torch.optim.Optimizer | None = None  # the recipe's, once it has been asked for
        self._groups_of_last_fit: list[dict[str, Any]] = []
        self.holds_average = False  # whether the weights have changed places with their average

    def recipes_optimizer(self, weights: list[Tensor], fused: bool) -> torch.optim.Optimizer:
        """Builds the optimizer at the first call. A second `fit` gets the same one, with its state.

        In a second `fit` it has only its first parameter group until `restore_groups` is called. A subclass can
        therefore add its own groups again, as it did in the first.
        """
        if self.optimizer is not None and len(self.optimizer.param_groups) > 1:
            self._groups_of_last_fit = self._groups_of_last_fit or self.optimizer.param_groups
            self.optimizer.param_groups = [self._groups_of_last_fit[0] | {"params": weights}]
        if self.optimizer is None:
            name = self._recipe.optimizer
            if imports_other_code(name) and not self.may_import_optimizer:
                raise UserError(f"a checkpoint cannot make wordlm import {name}; give load_from_checkpoint a config=")
            self.optimizer = build_optimizer(weights, self._recipe, fused)
            self.optimizer.param_groups[0][_SCHEDULED_RATE] = self._recipe.lr
        return self.optimizer

    def adopt_new_weights(self, module: LightningModule) -> None:
        """Adds to the recipe's optimizer the weights that have been unfrozen or replaced since it was built."""
        optimizer = self.optimizer
        if optimizer is None or module.trainer.optimizers != [optimizer]:
            return
        known = set(weights_of(optimizer))
        new = [weight for weight in trainable_weights(module) if weight not in known]
        if not new:
            return
        gone = known - set(module.parameters())
        for group in optimizer.param_groups:
            group["params"] = [weight for weight in group["params"] if weight not in gone]
        for weight in gone:
            optimizer.state.pop(weight, None)
        optimizer.param_groups[0]["params"] += new

    def restore_groups(self, trainer: Trainer) -> None:
        """Restores the parameter groups of the last `fit` or of the checkpoint, to match the optimizer's state."""
        if self.optimizer is not None and self._groups_of_last_fit:
            self.optimizer.param_groups, self._groups_of_last_fit = self._groups_of_last_fit, []
        saved, self.resumed_groups = self.resumed_groups, []
        if self.optimizer is None or trainer.optimizers != [self.optimizer] or len(saved) != 1:
            return
        self.optimizer.param_groups.clear()
        for weights in saved[0]:
            self.optimizer.add_param_group({"params": [weight for weight in weights if weight is not None]})

    # The rate

    def follows_schedule(self, trainer: Trainer) -> bool:
        """Whether `model.schedule` sets the rate. A scheduler that Lightning steps takes its place."""
        return self.optimizer in trainer.optimizers and not trainer.lr_scheduler_configs

    def set_rate(self, ledger: Ledger) -> None:
        """Sets the rate of the next step. If someone has changed a group's rate, it keeps its ratio to the schedule."""
        if self.optimizer is None or not self.follows_schedule(ledger.trainer):
            return
        first_window = ledger.progress.window - len(ledger.steps.windows)  # a step has the rate of its first window
        progress = dataclasses.replace(ledger.progress, window=first_window)
        rate = learning_rate(ledger.recipe, progress, ledger.windows, ledger.epochs)
        first_group = self.optimizer.param_groups[0]
        previous = first_group.get(_SCHEDULED_RATE, first_group["lr"])
        first_group[_SCHEDULED_RATE] = rate
        for group in self.optimizer.param_groups:
            share = group["lr"] / previous if previous else group.pop(_SHARE_OF_RATE, 1.0)
            group["lr"] = rate * share
            if rate == 0:
                group[_SHARE_OF_RATE] = share

    def _scales_rate(self, ledger: Ledger) -> bool:
        """Whether the rate follows the window's length. Without that, a short window's tokens would weigh more."""
        return self._recipe.vary_bptt and self._recipe.loss == "mean" and self.follows_schedule(ledger.trainer)

    # One step, in the order of the calls

    def begin_window(self, ledger: Ledger) -> None:
        self._rates = None
        self._norms = None
        self._has_decayed = False
        if isinstance(self.optimizer, Optimizer):
            self.optimizer.averaging = self._averages(ledger)
            self.optimizer.norms = None

    def _averages(self, ledger: Ledger) -> bool:
        return self._recipe.average == "exponential" or ledger.progress.triggered

    def begin_step(self, ledger: Ledger) -> None:
        """Notes the rate, and scales it to the length of the windows. Only a window's first call counts."""
        if self._rates is not None:
            return
        groups = ledger.trainer.optimizers[0].param_groups
        self._rates = [group["lr"] for group in groups]
        if self._scales_rate(ledger):
            usual_tokens = len(ledger.steps.windows) * self._recipe.bptt * self._recipe.batch_size
            for group in groups:
                group["lr"] = group["lr"] * ledger.steps.waiting_tokens / usual_tokens

    @torch.no_grad()
    def clip_and_decay(self, optimizer: torch.optim.Optimizer) -> None:
        """Does for any other optimizer what ours does within its step. Gradients that are not finite are dropped."""
        if isinstance(optimizer, Optimizer):
            return
        weights = [weight for weight in weights_of(optimizer) if weight.grad is not None]
        if not weights:
            return
        norms = torch.stack([gradient_norm(weight.grad) for weight in weights if weight.grad is not None])
        total = torch.linalg.vector_norm(norms)
        is_first = self._norms is None  # L-BFGS asks for the gradients several times in a step
        if is_first:
            self._norms = norms
            self._weights_with_norms = weights
        if not total.isfinite():
            optimizer.zero_grad()  # optimizers leave a weight alone if it has no gradient
            return
        if self._recipe.clip is not None:
            torch.nn.utils.clip_grads_with_norm_(weights, self._recipe.clip, total)
        self.decay(optimizer)

    @torch.no_grad()
    def decay(self, optimizer: torch.optim.Optimizer) -> None:
        """Applies `model.weight_decay` once in a step, if this is the recipe's optimizer and one of torch's."""
        is_due = optimizer is self.optimizer and self._recipe.weight_decay and not self._has_decayed
        if not is_due or isinstance(optimizer, Optimizer):
            return
        self._has_decayed = True
        for group in optimizer.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    weight.mul_(1 - group["lr"] * weight_decay_of(weight, self._recipe.weight_decay, self._recipe))

    def end_step(self, ledger: Ledger) -> TakenStep:
        """Puts back the rate, updates the average, and tells what the step was."""
        trainer = ledger.trainer
        groups = trainer.optimizers[0].param_groups
        rates = self._rates or [group["lr"] for group in groups]
        if self._scales_rate(ledger):
            for group, rate in zip(groups, rates, strict=False):
                group["lr"] = rate
        norms, weights = self._norms, self._weights_with_norms
        if isinstance(self.optimizer, Optimizer):
            if self.optimizer.norms is not None:
                norms, weights = self.optimizer.norms, self.optimizer.weights_with_norms
        elif self.optimizer in trainer.optimizers and self._averages(ledger) and _are_finite(norms):
            averaging.update_average(self.optimizer, self._recipe)
        if loop_state.loss_scaler(trainer) and not _are_finite(norms):
            norms = None  # float16's scaler has skipped the step, as it often does
        return TakenStep(float(rates[0]), norms, weights)

    def catch_up_all(self) -> None:
        """Brings up to date any rows that the optimizer has left behind, so that anyone may read the weights."""
        if isinstance(self.optimizer, Optimizer):
            self.optimizer.catch_up_all()

    # The average

    def averages(self) -> dict[Tensor, Tensor]:
        """Returns each weight's average. While `holds_average`, these are the weights that train instead."""
        return {} if self.optimizer is None else averaging.averages(self.optimizer)

    def hold_average(self, hold: bool) -> None:
        """Puts the average in the place of the weights, if there is one, or with `hold` false puts the weights back."""
        if hold:
            self.catch_up_all()
        if hold != self.holds_average and self.optimizer is not None and self.averages():
            averaging.swap_average(self.optimizer)
            self.holds_average = hold


def _are_finite(norms: Tensor | None) -> bool:
    return norms is None or bool(norms.isfinite().all())
