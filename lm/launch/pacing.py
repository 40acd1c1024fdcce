"""Decides after each step whether to log, validate, save or stop. All processes decide alike."""

import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from lm.launch.trainer_options import portion
from lm.training.module import Training


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.exit_code = 128 + number


class Pacing(Callback):
    """Runs before the other callbacks."""

    def __init__(self, module: Training) -> None:
        self._module, self._options = module, module.options
        self._seconds = self._options.seconds
        self._deadline = self._saved_at = 0.0
        self._received = 0
        self._handlers: dict[int, Any] = {}
        self.signal = 0  # one that any process has received
        self.save_due = False

    def on_train_start(self, trainer: Trainer, _: Any) -> None:
        self._saved_at = time.monotonic()
        self._deadline = self._saved_at + (self._seconds or float("inf"))
        # Lightning's handlers exit without a checkpoint. Ours set a flag for the step's end.
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: signal.signal(n, self._on_signal) for n in (signal.SIGINT, signal.SIGTERM)}

    def _on_signal(self, number: int, frame: Any) -> None:
        self._received = number

    def restore_signals(self) -> None:
        while self._handlers:
            number, handler = self._handlers.popitem()
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, handler)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        module, options, progress = self._module, self._options, self._module.progress
        on_schedule = progress.step % options.log_every_n_steps == 0
        out_of_time = False
        if on_schedule or module.epoch_finished or trainer.world_size == 1 or module.device.type == "cpu":
            out_of_time = self._poll(trainer)

        last_epoch = options.max_epochs != -1 and progress.epoch + 1 >= module.epochs
        if out_of_time or progress.step == options.max_steps or (module.epoch_finished and last_epoch):
            trainer.should_stop = True  # which also makes Lightning validate
        every = options.val_check_interval
        validate = every is not None and progress.window % portion(every, module.windows) == 0
        if isinstance(every, int) and options.check_val_every_n_epoch is None:
            validate = progress.step % every == 0
        elif module.epoch_finished:
            validate = (progress.epoch + 1) % (options.check_val_every_n_epoch or 1) == 0
        trainer.val_check_batch = 1 if validate else sys.maxsize

        module.log_due = on_schedule or trainer.should_stop
        if module.log_due or validate or module.epoch_finished or self.save_due or self.signal:
            module.settle()

    def _poll(self, trainer: Trainer) -> bool:
        now = time.monotonic()
        overdue = now - self._saved_at > 60 * self._module.config.checkpoint_minutes
        flags = [self._received, int(overdue), int(now > self._deadline)]
        if trainer.world_size > 1:
            shared = torch.tensor(flags, device=self._module.device)
            torch.distributed.all_reduce(shared, torch.distributed.ReduceOp.MAX)
            flags = shared.tolist()
        self.signal, self.save_due = flags[0], bool(flags[1])
        return bool(flags[2])

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        self._poll(trainer)
        if self._module.epoch_finished:  # Lightning calls this hook for a partial epoch too
            self._module.finish_epoch()

    def saved(self) -> None:
        self._saved_at, self.save_due = time.monotonic(), False


class Saving(Callback):
    """Writes last.ckpt and best.ckpt, and ends an interrupted run. Runs after the other callbacks."""

    def __init__(self, module: Training, pacing: Pacing, folder: Path, on_save: Callable[[], None]) -> None:
        self._module, self._pacing, self._folder, self._on_save = module, pacing, folder, on_save

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        # Wait for a validation that is due, or resuming would skip it.
        waiting = self._module.epoch_finished or trainer.should_stop or trainer.val_check_batch == 1
        if (self._pacing.save_due or self._pacing.signal) and not waiting:
            self._save_last(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: Any) -> None:
        if self._pacing.save_due or self._pacing.signal:  # put off by a validation in mid-epoch
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, _: Any) -> None:
        progress, valid_ppl = self._module.progress, self._module.valid_ppl
        if valid_ppl is not None and (progress.best_valid_ppl is None or valid_ppl < progress.best_valid_ppl):
            progress.best_valid_ppl = valid_ppl
            if self._module.options.enable_checkpointing:  # the weights just validated: the average, if any
                trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)

    def on_train_epoch_end(self, trainer: Trainer, _: Any) -> None:
        self._save_last(trainer)

    def _save_last(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            for logger in trainer.loggers:  # curves must reach at least as far as the checkpoint
                logger.experiment.flush()  # type: ignore[attr-defined]
        if self._module.options.enable_checkpointing:
            trainer.save_checkpoint(self._folder / "last.ckpt", weights_only=False)
        self._pacing.saved()
        self._on_save()
        if self._pacing.signal:
            raise Interrupted(self._pacing.signal)
