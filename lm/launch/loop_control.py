"""The launcher's callbacks that run before all others: when a run stops, validates and saves."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Timer

from lm.cluster.signals import SignalTrap
from lm.training import LanguageModelModule, loop_state
from lm.training.built_in_callback import BuiltInCallback


class ProcessTimer(Timer, BuiltInCallback):
    """Counts `trainer.max_time` from each start, where Lightning's timer adds it up over resumed runs."""

    def state_dict(self) -> dict[str, Any]:
        return {}


def has_timed_out(callbacks: Iterable[Callback]) -> bool:
    """Returns whether `trainer.max_time` is used up."""
    return any(isinstance(each, ProcessTimer) and (each.time_remaining() or 0) <= 0 for each in callbacks)


class ValidateAtEpochEnd(BuiltInCallback):
    """Adds a validation at the end of each epoch, which Lightning may skip when `val_check_interval` is set."""

    def __init__(self) -> None:
        self._interval: int | float | None = None

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if module.ledger.epoch_finished and trainer.val_check_batch is not None:
            self._interval = trainer.val_check_batch
            trainer.val_check_batch = 1

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._interval is not None:
            trainer.val_check_batch = self._interval
            self._interval = None


class SaveTriggers(BuiltInCallback):
    """Decides when a signal or the clock calls for a checkpoint. All processes reach the same decision."""

    def __init__(self, trap: SignalTrap, checkpoint_minutes: float) -> None:
        self.signal = 0  # one that any process has received
        self.save_due = False
        self._trap = trap
        self._seconds_between_saves = 60 * checkpoint_minutes
        self._saved_at = 0.0

    def on_validation_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._trap.arm()

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._trap.arm()
        self.saved()

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if trainer.global_step == trainer.max_steps:
            trainer.should_stop = True  # which makes Lightning validate
        if trainer.should_stop and module.recent:
            module.ledger.make_log_point()
        would_hold_up_gpus = trainer.world_size > 1 and module.on_gpu and not module.log_due
        if not module.is_within_step and not would_hold_up_gpus:
            self._poll(trainer, module)
        if self.signal and module.recent:  # or the steps since the last point would be in none
            module.ledger.make_log_point()

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._poll(trainer, module)

    def _poll(self, trainer: Trainer, module: LanguageModelModule) -> None:
        overdue = time.monotonic() - self._saved_at > self._seconds_between_saves
        flags = [self._trap.received, int(overdue)]
        if trainer.world_size > 1:
            shared = torch.tensor(flags, device=module.device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            flags = shared.tolist()
        self.signal = flags[0]
        self.save_due = bool(flags[1])

    def saved(self) -> None:
        self._saved_at = time.monotonic()
        self.save_due = False

    def on_test_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._trap.arm()

    def on_test_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any, **__: Any) -> None:
        self._trap.raise_if_received()


class LogAtLastStep(BuiltInCallback):
    """Puts the figures of `validate` and `test` at the run's last step, with no `epoch` tag beside them."""

    def on_validation_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if not loop_state.is_fitting(trainer):
            self.on_test_epoch_end(trainer, module)

    def on_test_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        module.log("step", float(module.progress.step), sync_dist=True, reduce_fx="max")
