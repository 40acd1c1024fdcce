"""SGD and AdamW with clipping and weight averaging, on `lm.ops.update`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lm.kernels import buffers
from lm.ops.lag import Lag
from lm.ops.update import OPTIMIZERS, Rule, Slot, gradient_norm, update
from lm.training.config import OptimizerSettings
from lm.training.optim import averaging
from lm.training.optim.averaging import AVERAGE, AVERAGED_STEPS

Group = dict[str, Any]


def weight_decay_of(weight: Tensor, decay: float, settings: OptimizerSettings) -> float:
    """Returns `decay`, or zero for a bias that the recipe spares."""
    is_bias = weight.dim() <= 1
    if is_bias and not settings.decay_biases:
        return 0.0
    return decay


class Optimizer(torch.optim.Optimizer):
    """Clips, decays, steps and averages in one pass. Like torch's optimizers, it skips a weight without a gradient.

    While `rows_may_lag`, a sparse gradient updates only its own rows. Another must be caught up before it is read.
    """

    def __init__(self, parameters: Iterable[Tensor], recipe: OptimizerSettings, fused: bool) -> None:
        self.recipe = recipe
        super().__init__(parameters, {"lr": recipe.lr, "steps": 0, AVERAGED_STEPS: 0, **self._recipes_options()})
        self.fused = fused
        self.averaging = False
        self.norms: Tensor | None = None  # of the last step's gradients, before clipping
        self.weights_with_norms: list[Tensor] = []
        self.rows_may_lag = False
        self._lags: dict[Tensor, Lag] = {}

    def _recipes_options(self) -> Group:
        options: Group = {"weight_decay": self.recipe.weight_decay}
        if self.recipe.optimizer == "adamw":
            options["betas"] = (self.recipe.beta1, self.recipe.beta2)
        return options

    def __getstate__(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("recipe", "fused", "averaging", "norms", "weights_with_norms")}
        self.catch_up_all()
        return super().__getstate__() | own | {"rows_may_lag": False, "_lags": {}}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Loads the state. The recipe gives the options that the state lacks."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group.update(self._recipes_options() | group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        steps = self.param_groups[0]["steps"]
        loss = None if closure is None else closure()
        if self.param_groups[0]["steps"] == steps:  # or else the closure has replayed a graph that holds the update
            self._update()
        return loss

    def catch_up(self, words: Tensor) -> None:
        """Brings these words' rows up to date in every matrix that lags."""
        for lag in self._lags.values():
            lag.catch_up(words)

    def catch_up_all(self) -> None:
        """Brings every row up to date, and keeps it so until `rows_may_lag` is set again."""
        for lag in self._lags.values():
            lag.catch_up()
        self._lags = {}
        self.rows_may_lag = False

    def _update(self) -> None:
        work = [(group, slots) for group in self.param_groups if (slots := self._slots_of(group))]
        self.weights_with_norms = [slot.weight for _, slots in work for slot in slots]
        if len(work) == 1:
            group, slots = work[0]
            self.norms = update(slots, self.next_rule(group), self.fused)
        elif work:
            self._update_groups(work)

    def _update_groups(self, work: list[tuple[Group, list[Slot]]]) -> None:
        """Clips by the norm over all groups, and then updates each group with its own options."""
        self.norms = torch.stack([gradient_norm(slot.gradient) for _, slots in work for slot in slots])
        total = torch.linalg.vector_norm(self.norms)
        if not total.isfinite():
            return
        share = min(1.0, (self.recipe.clip or math.inf) / (float(total) + 1e-6))
        for group, slots in work:
            clipped = [slot._replace(gradient=slot.gradient * share) for slot in slots]
            update(clipped, self.next_rule(group)._replace(clip=math.inf), self.fused)

    def _slots_of(self, group: Group) -> list[Slot]:
        return [self.slot(group, weight, weight.grad) for weight in group["params"] if weight.grad is not None]

    def next_rule(self, group: Group) -> Rule:
        """Counts a step of the group, and returns the numbers that the kernel takes it with."""
        recipe = self.recipe
        group["steps"] += 1
        share = 0.0
        if self.averaging:
            group[AVERAGED_STEPS] += 1
            share = averaging.average_share(recipe, group[AVERAGED_STEPS])
        beta1, beta2 = group.get("betas", (recipe.beta1, recipe.beta2))
        return Rule(
            optimizer=OPTIMIZERS.index(recipe.optimizer),
            clip=recipe.clip or math.inf,
            rate=group["lr"],
            beta1=beta1,
            beta2=beta2,
            epsilon=1e-8,
            correction1=1 - beta1 ** group["steps"],
            correction2=1 - beta2 ** group["steps"],
            average_share=share,
        )

    def slot(self, group: Group, weight: Tensor, gradient: Tensor) -> Slot:
        """Gathers what the kernel needs of one weight, and makes the weight's state if it has none yet."""
        state = self.state[weight]
        if self.recipe.optimizer == "adamw" and "mean" not in state:
            state["mean"] = buffers.empty(weight.shape, weight).zero_()
            state["variance"] = buffers.empty(weight.shape, weight).zero_()
        if self.averaging and AVERAGE not in state:
            state[AVERAGE] = buffers.empty(weight.shape, weight).copy_(weight.detach())
        decay = weight_decay_of(weight, group["weight_decay"], self.recipe)
        idle_rows_move = bool(state or decay)
        if self.rows_may_lag and gradient.is_sparse and idle_rows_move and weight not in self._lags:
            self._lags[weight] = Lag(weight, state)
        return Slot(weight, gradient, **state, weight_decay=decay, lag=self._lags.get(weight))
