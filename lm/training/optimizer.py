"""SGD and AdamW with clipping and weight averaging, on `lm.ops.update`."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from lm.kernels import buffers
from lm.ops.update import OPTIMIZERS, Rule, Slot, update
from lm.training.config import Recipe


class Optimizer(torch.optim.Optimizer):
    """Settings come from the recipe and not from a checkpoint, so overrides work on resuming."""

    def __init__(self, parameters: Iterable[Tensor], recipe: Recipe, fused: bool) -> None:
        super().__init__(parameters, {"lr": recipe.lr, "steps": 0, "averaged_steps": 0})
        self.recipe, self.fused = recipe, fused
        self.averaging = False
        self.norms: Tensor | None = None  # of the last step's gradients, before clipping

    @property
    def weights(self) -> list[Tensor]:
        return list(self.param_groups[0]["params"])

    def _slot(self, weight: Any) -> Slot:
        state = self.state[weight]
        if self.recipe.optimizer == "adamw" and "mean" not in state:
            state["mean"], state["variance"] = (buffers.empty(weight.shape, weight).zero_() for _ in range(2))
        if self.averaging and "average" not in state:
            state["average"] = buffers.empty(weight.shape, weight).copy_(weight.detach())
        decays = self.recipe.decay_biases or weight.dim() > 1
        return Slot(weight, weight.grad, **state, weight_decay=self.recipe.weight_decay if decays else 0.0)

    def _average_share(self, count: int) -> float:
        if self.recipe.average == "triggered":
            return 1 / count
        # A young average has a short memory, so that the initial weights leave it quickly.
        return max(1 - self.recipe.average_decay, 9 / (count + 8))

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        if closure is not None:
            closure()
        recipe, group = self.recipe, self.param_groups[0]
        group["steps"] += 1
        group["averaged_steps"] += self.averaging
        rule = Rule(
            optimizer=OPTIMIZERS.index(recipe.optimizer),
            clip=recipe.clip or math.inf,
            rate=group["lr"],
            beta1=recipe.beta1,
            beta2=recipe.beta2,
            epsilon=1e-8,
            correction1=1 - recipe.beta1 ** group["steps"],
            correction2=1 - recipe.beta2 ** group["steps"],
            average_share=self._average_share(group["averaged_steps"]) if self.averaging else 0.0,
        )
        self.norms = update([self._slot(weight) for weight in self.weights], rule, self.fused)

    @torch.no_grad()
    def swap_average(self) -> None:
        """Exchanges the weights with their average, if there is one. A second call undoes it."""
        for weight in self.weights:
            if (average := self.state[weight].get("average")) is not None:
                held = weight.clone()
                weight.copy_(average)
                average.copy_(held)
