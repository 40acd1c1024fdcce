"""Logs the gradient norms before clipping, reusing the norms that the update computed."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor

from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback
from lm.training.guard import Step
from lm.training.weights import layer_names


class GradNorm(BuiltInCallback):
    """Logs the total norm, each layer's norm and the share of steps clipped, as means since the last logged point."""

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.log_due:
            return
        steps = [step for step in module.recent if step.norms is not None]
        if not steps:
            return
        layer_of = layer_names(module)
        by_step = [_squares_by_layer(step, layer_of) for step in steps]
        totals = [math.sqrt(sum(squares.values())) for squares in by_step]
        clipped = [total > (module.recipe.clip or math.inf) for total in totals]
        metrics = {"total": fmean(totals), "clipped_fraction": fmean(clipped)}
        for layer in dict.fromkeys(layer for squares in by_step for layer in squares):
            metrics[layer] = fmean(math.sqrt(squares[layer]) for squares in by_step if layer in squares)
        module.log_scalars({f"grad_norm/{name}": value for name, value in metrics.items()})


def _squares_by_layer(step: Step, layer_of: dict[Tensor, str]) -> dict[str, float]:
    assert step.norms is not None
    squares: dict[str, float] = defaultdict(float)
    for weight, norm in zip(step.weights, step.norms.tolist(), strict=True):
        squares[layer_of.get(weight, "other")] += norm**2
    return squares
