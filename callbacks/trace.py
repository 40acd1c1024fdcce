"""Profiles a few steps, and writes trace.json to the run folder and a table to TensorBoard."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Trainer

from lm.callbacks import board
from lm.system.fields import Count, Natural
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


class Trace(BuiltInCallback):
    def __init__(self, skip_steps: int = 3, steps: int = 3) -> None:
        self._first = convert(Natural, skip_steps, "skip_steps")
        self._last = self._first + convert(Count, steps, "steps")
        self._start = 0  # the step that this process began from
        self._profile: torch.profiler.profile | None = None

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._start = module.progress.step

    def on_train_batch_start(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        is_due = module.progress.step - self._start == self._first
        if is_due and self._profile is None and trainer.is_global_zero:
            self._profile = torch.profiler.profile(acc_events=True)
            self._profile.start()

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if module.progress.step - self._start >= self._last or trainer.should_stop:
            self._write(trainer, module)

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._write(trainer, module)

    def on_exception(self, trainer: Trainer, module: LanguageModelModule, exception: BaseException) -> None:
        if self._profile is not None:
            self._profile.stop()

    def _write(self, trainer: Trainer, module: LanguageModelModule) -> None:
        profile = self._profile
        if profile is None:
            return
        self._profile = None
        profile.stop()
        profile.export_chrome_trace(str(Path(trainer.default_root_dir) / "trace.json"))
        if board.has_board(trainer):
            order = "self_device_time_total" if module.on_gpu else "self_cpu_time_total"
            table = profile.key_averages().table(order, row_limit=20)
            board.write_text(trainer, "profile", table, module.progress.step)
