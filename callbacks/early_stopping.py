"""Stops a run whose validation perplexity no longer improves."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.system.schema import Count, convert


class EarlyStopping(Callback):
    """Reads the run's own history, so it has no state to lose on resuming."""

    def __init__(self, patience: int | None = None) -> None:
        self._patience = convert(Count | None, patience, "patience")

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        history = module.progress.history
        if self._patience and history and len(history) - 1 - history.index(min(history)) >= self._patience:
            logging.getLogger("wordlm").info(f"Stopping early: no better validation in {self._patience} epochs")
            trainer.should_stop = True
