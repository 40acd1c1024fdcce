"""Stops a run whose monitored metric no longer improves."""

from pytorch_lightning import Trainer

from lm.runs.folder import log
from lm.system.fields import Count
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


class EarlyStopping(BuiltInCallback):
    """Stops training after `patience` validations in which the monitored metric has not improved.

    It reads the module's history of the validations that the schedule has acted on, so it has no state of its own to
    lose on resuming.
    """

    only_watches = False

    def __init__(self, patience: int | None = None) -> None:
        self._patience = convert(Count | None, patience, "patience")
        self.only_watches = patience is None

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._check(trainer, module)  # a run that has stopped early stays stopped

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.state.fn == "fit":
            self._check(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._check(trainer, module)

    def _check(self, trainer: Trainer, module: LanguageModelModule) -> None:
        history = list(map(module.config.monitored.cost, module.progress.history))
        if self._patience is None or not history or trainer.should_stop:
            return
        since_best = len(history) - 1 - history.index(min(history))
        if since_best >= self._patience:
            log.info(
                f"Stopping early: {since_best} validations without a better one; "
                "raise callbacks.early_stopping.patience to train on"
            )
            trainer.should_stop = True
