"""Histograms of the weights, and of their gradients before clipping."""

from pytorch_lightning import Callback, Trainer
from torch.optim import Optimizer

from lm.callbacks.board import writer_of
from lm.system.schema import Count, convert
from lm.training import LanguageModelModule


class Histograms(Callback):
    def __init__(self, every_n_steps: int = 500) -> None:
        self._every = convert(Count, every_n_steps, "every_n_steps")

    def on_before_optimizer_step(self, trainer: Trainer, module: LanguageModelModule, optimizer: Optimizer) -> None:
        writer = writer_of(trainer)
        if writer is None or module.progress.step % self._every:
            return
        for name, weight in module.model.named_parameters():
            tensors = {"weights": weight.detach()}
            if weight.grad is not None:
                tensors["gradients"] = weight.grad.to_dense()
            for kind, values in tensors.items():
                if values.isfinite().all():
                    writer.add_histogram(f"{kind}/{name}", values, module.progress.step + 1)
