"""Writes histograms of the weights, and of their gradients before clipping, to TensorBoard."""

from typing import Any

from pytorch_lightning import Trainer
from torch import Tensor
from torch.optim import Optimizer

from lm.callbacks import board
from lm.system.fields import Count
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


class Histograms(BuiltInCallback):
    """Writes histograms at the first step and every `every_n_steps` after it, and one of the final weights."""

    reads_weights_between_steps = True

    def __init__(self, every_n_steps: int = 500) -> None:
        self._every = convert(Count, every_n_steps, "every_n_steps")
        self._weights_are_current = True

    def _is_due(self, step: int) -> bool:
        return (step - 1) % self._every == 0

    def on_before_optimizer_step(self, trainer: Trainer, module: LanguageModelModule, optimizer: Optimizer) -> None:
        self._weights_are_current = False
        step = module.progress.step + 1
        if not self._is_due(step):
            return
        for name, weight in module.model.named_parameters():
            if weight.grad is not None:
                _log(trainer, f"gradients/{name}", weight.grad.to_dense(), step)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if self._is_due(module.progress.step):
            self._log_weights(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._log_weights(trainer, module)

    def _log_weights(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._weights_are_current:
            return
        self._weights_are_current = True
        for name, weight in module.model.named_parameters():
            _log(trainer, f"weights/{name}", weight.detach(), module.progress.step)


def _log(trainer: Trainer, tag: str, values: Tensor, step: int) -> None:
    if board.has_board(trainer) and values.isfinite().all():
        copy = values.to("cpu", copy=True)
        board.write(trainer, lambda writer: writer.add_histogram(tag, copy, step))
