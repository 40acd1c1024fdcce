"""Gradient norms before clipping, from those that the update computed."""

import math
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from lm.training import LanguageModelModule


class GradNorm(Callback):
    """Each point is the mean over the steps since the one before."""

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.log_due:
            return
        norms = [step.norms for step in module.recent if step.norms is not None]
        if not norms:
            return
        squares = torch.stack(norms).cpu().double().square()  # [steps, parameters]
        totals = squares.sum(1).sqrt()
        clipped = totals > (module.recipe.clip or math.inf)
        metrics = {"total": totals.mean(), "clipped_fraction": clipped.double().mean()}
        for layer in dict.fromkeys(module.layers):
            in_layer = [name == layer for name in module.layers]
            metrics[layer] = squares[:, in_layer].sum(1).sqrt().mean()
        module.log_scalars({f"grad_norm/{name}": float(value) for name, value in metrics.items()})
