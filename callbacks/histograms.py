"""Histograms of the weights, and of their gradients before clipping."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.callbacks.board import writer_of
from lm.system.schema import Count, convert


class Histograms(Callback):
    def __init__(self, every_n_steps: int = 500) -> None:
        self._every = convert(Count, every_n_steps, "every_n_steps")

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, optimizer: Any) -> None:
        if module.progress.step % self._every or (writer := writer_of(trainer)) is None:
            return
        for name, weight in module.model.named_parameters():
            for kind, values in (("weights", weight.detach()), ("gradients", weight.grad)):
                if values is not None and (values := values.to_dense()).isfinite().all():
                    writer.add_histogram(f"{kind}/{name}", values, module.progress.step + 1)
