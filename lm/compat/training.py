"""`Training`, `Pacing` and `Saving`. Each builds, from its released arguments, the parts that took over its job."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from torch import Tensor

from lm.compat.hook import CALLER_OF_A_LOST_ATTRIBUTE, warn
from lm.data.corpus import Corpus
from lm.launch.pacing import Pacer
from lm.launch.saving import RunCheckpoints
from lm.launch.signals import SignalTrap
from lm.launch.trainer import leading_callbacks, loop_arguments
from lm.launch.trainer_options import TrainerOptions, parse_trainer, portion
from lm.model import LanguageModel
from lm.training import Config, LanguageModelModule, TextDataModule
from lm.training.loaders import TrainingWindows, ValidationWindows


def options_of(module: LanguageModelModule) -> TrainerOptions:
    warn("LanguageModelModule.options", "the Trainer's attributes", CALLER_OF_A_LOST_ATTRIBUTE)
    return parse_trainer(module.config.trainer)[0]


def record_of(module: LanguageModelModule) -> Callable[[Mapping[str, float]], None]:
    warn("LanguageModelModule.record", "log_scalars", CALLER_OF_A_LOST_ATTRIBUTE)
    return module.log_scalars


def settle_of(module: LanguageModelModule) -> Callable[[], None]:
    warn("LanguageModelModule.settle", "read_losses", CALLER_OF_A_LOST_ATTRIBUTE)
    return module.read_losses


def total_of(module: LanguageModelModule) -> Callable[[Tensor], Tensor]:
    warn("LanguageModelModule.total", "sum_over_processes", CALLER_OF_A_LOST_ATTRIBUTE)
    return module.sum_over_processes


class Training(LanguageModelModule):
    """A module that brings its own data, and takes its limits on an epoch from `options`."""

    def __init__(
        self, config: Config, options: TrainerOptions, corpus: Corpus, model: LanguageModel, started: float
    ) -> None:
        super().__init__(config, corpus, model)
        self.options = options
        self.started = started
        self.data = TextDataModule(config, corpus)

    @property
    def epochs(self) -> int:
        limit = self.options.max_epochs
        return limit if limit is not None and limit > 0 else self.recipe.epochs

    def setup(self, stage: str) -> None:
        self.data.trainer = self.trainer
        self.data.setup(stage)
        if self.options.limit_train_batches is not None:
            self.trainer.limit_train_batches = self.options.limit_train_batches
        if self.options.limit_val_batches is not None:
            self.trainer.limit_val_batches = portion(self.options.limit_val_batches, len(self.val_dataloader()))
        super().setup(stage)

    def train_dataloader(self) -> TrainingWindows:
        return self.data.train_dataloader()

    def val_dataloader(self) -> ValidationWindows:
        return self.data.val_dataloader()


class Pacing(Pacer):
    """Gives the Trainer the limits and intervals of the module's `options`."""

    def __init__(self, module: Training) -> None:
        super().__init__(SignalTrap(), module.config.checkpoint_minutes)
        self._loop = loop_arguments(module.options, module.data)
        self._leading = leading_callbacks(module.options, self._loop)

    def setup(self, trainer: Trainer, module: LanguageModelModule, stage: str) -> None:
        if stage != "fit":
            return
        loop = self._loop
        if trainer.max_steps == -1:
            trainer.fit_loop.epoch_loop.max_steps = loop["max_steps"]
        if loop["max_epochs"] != -1 and not 0 <= (trainer.max_epochs or -1) < loop["max_epochs"]:
            trainer.fit_loop.max_epochs = loop["max_epochs"]
        trainer.log_every_n_steps = loop["log_every_n_steps"]  # type: ignore[attr-defined]
        trainer.check_val_every_n_epoch = loop["check_val_every_n_epoch"]
        trainer.val_check_interval = loop["val_check_interval"] or 1.0
        others = [callback for callback in trainer.callbacks if callback not in self._leading]  # type: ignore[attr-defined]
        trainer.callbacks = [*self._leading, *others]  # type: ignore[attr-defined]

    def restore_signals(self) -> None:
        self._trap.disarm()


class Saving(Callback):
    """Not a `Checkpoint`, which a Trainer with `enable_checkpointing=False` would refuse."""

    def __init__(self, module: Training, pacing: Pacing, folder: Path, on_save: Callable[[], None]) -> None:
        self._checkpoints = RunCheckpoints(pacing, folder, on_save, module.options.enable_checkpointing)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        self._checkpoints.on_train_batch_end(trainer, module)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._checkpoints.on_validation_end(trainer, module)

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._checkpoints.on_train_epoch_end(trainer, module)
