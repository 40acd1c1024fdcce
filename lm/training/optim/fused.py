"""SGD and AdamW with clipping and weight averaging, on `lm.ops.update`."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from lm.kernels import buffers
from lm.ops.update import OPTIMIZERS, Rule, Slot, update
from lm.training.config import OptimizerSettings
from lm.training.optim import averaging
from lm.training.optim.averaging import AVERAGE, AVERAGED_STEPS


def weight_decay_of(weight: Tensor, settings: OptimizerSettings) -> float:
    is_bias = weight.dim() == 1
    if is_bias and not settings.decay_biases:
        return 0.0
    return settings.weight_decay


class Optimizer(torch.optim.Optimizer):
    """Settings come from the recipe and not from a checkpoint, so overrides work on resuming."""

    def __init__(self, parameters: Iterable[Tensor], recipe: OptimizerSettings, fused: bool) -> None:
        super().__init__(parameters, {"lr": recipe.lr, "steps": 0, AVERAGED_STEPS: 0})
        self.recipe = recipe
        self.fused = fused
        self.averaging = False
        self.norms: Tensor | None = None  # of the last step's gradients, before clipping
        self._describe_rule()

    def __getstate__(self) -> dict[str, Any]:
        own = {"recipe": self.recipe, "fused": self.fused, "averaging": self.averaging, "norms": self.norms}
        return super().__getstate__() | own

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._describe_rule()

    def _describe_rule(self) -> None:
        """Under torch's names, for those who monitor an optimizer. The step does not read them."""
        described: dict[str, Any] = {"weight_decay": self.recipe.weight_decay}
        if self.recipe.optimizer == "adamw":
            described["betas"] = (self.recipe.beta1, self.recipe.beta2)
        self.defaults |= described
        self.param_groups[0].update(described)

    @property
    def weights(self) -> list[Tensor]:
        return list(self.param_groups[0]["params"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        steps = self.param_groups[0]["steps"]
        loss = None if closure is None else closure()
        if self.param_groups[0]["steps"] == steps:  # or else the closure has replayed a graph that holds the update
            slots = [self.slot(weight, weight.grad) for weight in self.weights]
            self.norms = update(slots, self.next_rule(), self.fused)
        return loss

    def next_rule(self) -> Rule:
        """Counts a step."""
        recipe = self.recipe
        group = self.param_groups[0]
        group["steps"] += 1
        share = 0.0
        if self.averaging:
            group[AVERAGED_STEPS] += 1
            share = averaging.average_share(recipe, group[AVERAGED_STEPS])
        return Rule(
            optimizer=OPTIMIZERS.index(recipe.optimizer),
            clip=recipe.clip or math.inf,
            rate=group["lr"],
            beta1=recipe.beta1,
            beta2=recipe.beta2,
            epsilon=1e-8,
            correction1=1 - recipe.beta1 ** group["steps"],
            correction2=1 - recipe.beta2 ** group["steps"],
            average_share=share,
        )

    def slot(self, weight: Tensor, gradient: Tensor | None) -> Slot:
        """Makes the weight's state, if it has none yet."""
        state = self.state[weight]
        if self.recipe.optimizer == "adamw" and "mean" not in state:
            state["mean"] = buffers.empty(weight.shape, weight).zero_()
            state["variance"] = buffers.empty(weight.shape, weight).zero_()
        if self.averaging and AVERAGE not in state:
            state[AVERAGE] = buffers.empty(weight.shape, weight).copy_(weight.detach())
        if gradient is None:
            gradient = torch.zeros_like(weight)
        return Slot(weight, gradient, **state, weight_decay=weight_decay_of(weight, self.recipe))

    def swap_average(self) -> None:
        """Exchanges the weights with their average, if there is one. A second call undoes it."""
        averaging.swap_average(self)
