"""Shows the progress of training, validation and testing: as a bar on a terminal, and as plain lines elsewhere."""

import contextlib
import math
import sys
import time
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import ProgressBar, Timer
from tqdm import tqdm

from lm.system.progress import SECONDS_BETWEEN_LINES, task
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback

_SECONDS_BETWEEN_BARS = 0.5


class Progress(ProgressBar, BuiltInCallback):
    def __init__(self) -> None:
        super().__init__()
        self._bar: tqdm[Any] | None = None
        self._evaluation: tqdm[Any] | None = None
        self._enabled = True
        self._started = 0.0
        self._first_window = 0
        self._due = 0.0

    def disable(self) -> None:
        self._enabled = False

    def enable(self) -> None:
        self._enabled = True

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._started = time.monotonic()
        self._first_window = module.progress.total_windows
        self._due = self._started + _SECONDS_BETWEEN_BARS
        if self._enabled and sys.stderr.isatty():
            self._bar = tqdm(total=1, leave=False, dynamic_ncols=True, bar_format="{bar}")

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        now = time.monotonic()
        if not self._enabled or (now < self._due and not trainer.should_stop):
            return
        seconds_per_window = (now - self._started) / (module.progress.total_windows - self._first_window)
        windows_left = _windows_left(trainer, module, seconds_per_window)
        done = module.progress.total_windows / (module.progress.total_windows + windows_left)
        heading = f"Epoch {module.progress.begun_epochs}"
        figures = _figures(module)
        if trainer.max_epochs != -1:
            heading += f"/{trainer.max_epochs}"
        if math.isfinite(windows_left):
            heading += f" {done:4.0%}"
            figures.append(f"{tqdm.format_interval(windows_left * seconds_per_window)} left")

        if self._bar is None:
            with contextlib.suppress(OSError):  # the reader may have been stopped by the signal that stops the run
                print(", ".join([heading, *figures]), file=sys.stderr, flush=True)
            self._due = now + SECONDS_BETWEEN_LINES
        else:
            self._bar.n = done
            self._bar.bar_format = f"{heading}|{{bar}}| {', '.join(figures)}"
            self._bar.refresh()
            self._due = now + _SECONDS_BETWEEN_BARS

    def on_train_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._bar is not None:
            self._bar.close()
            self._bar = None

    def on_validation_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._begin_evaluation("Validating", self.total_val_batches)

    def on_test_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._begin_evaluation("Testing", sum(trainer.num_test_batches))

    def _begin_evaluation(self, title: str, windows: float) -> None:
        if self._enabled:
            self._evaluation = task(title, int(windows) if math.isfinite(windows) else None, " windows")

    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        if self._evaluation is not None:
            self._evaluation.update()

    def on_validation_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if self._evaluation is not None:
            self._evaluation.close()
            self._evaluation = None

    def on_test_batch_end(self, *_: Any, **__: Any) -> None:
        self.on_validation_batch_end()

    def on_test_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self.on_validation_epoch_end(trainer, module)

    def on_exception(self, trainer: Trainer, module: LanguageModelModule, exception: BaseException) -> None:
        self.on_validation_epoch_end(trainer, module)
        self.on_train_end(trainer, module)


def _windows_left(trainer: Trainer, module: LanguageModelModule, seconds_per_window: float) -> float:
    """Returns the number of training windows until the run reaches its first limit, of epochs, steps or time."""
    progress = module.progress
    limits = [math.inf]
    if trainer.max_epochs is not None and trainer.max_epochs > 0:
        limits.append((trainer.max_epochs - progress.epoch) * trainer.num_training_batches - progress.window)
    if trainer.max_steps > 0:
        limits.append((trainer.max_steps - progress.step) * trainer.accumulate_grad_batches)
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        seconds_left = callback.time_remaining() if isinstance(callback, Timer) else None
        if seconds_left is not None:
            limits.append(seconds_left / seconds_per_window)
    return max(0, min(limits))


def _figures(module: LanguageModelModule) -> list[str]:
    figures = [f"step {module.progress.step}"]
    if module.train_ppl is not None:
        roughly = "~" if module.results["train_ppl_is_estimate"] else ""
        figures.append(f"perplexity {roughly}{module.train_ppl:.5g}")
    if "words_per_sec" in module.results:
        figures.append(f"{module.results['words_per_sec']:,.0f} words/s")
    return figures
