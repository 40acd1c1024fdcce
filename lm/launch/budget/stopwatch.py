"""Times a few steps of a recipe in a real Trainer, and a window of its validation and its test."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from pytorch_lightning import Trainer

from lm.data.batches import Window
from lm.data.corpus import Corpus
from lm.launch.components import build_module
from lm.launch.process_state import borrowed_process
from lm.launch.trainer import build_trainer, own_errors
from lm.model import LanguageModel
from lm.model.totals import evaluating, total_of
from lm.system import hardware
from lm.training import Config, LanguageModelModule, TextDataModule
from lm.training.built_in_callback import BuiltInCallback
from lm.training.trainer_options import TrainerOptions, clock_seconds, portion

WARMUP_WINDOWS = 3
_FEWEST_WINDOWS = 4
_ENDLESS_EPOCHS = 10**6
_SAVED_WEIGHTS_A_SECOND = 25e6  # into an epoch's two checkpoints, with the optimizer's state


@dataclass(frozen=True)
class Timing:
    """Holds the seconds taken by one training window, by the end of an epoch, and by the test."""

    window: float
    epoch_end: float  # validation and checkpoints
    test: float

    def total(self, epochs: int, windows: int) -> float:
        """Returns the seconds that a run takes with `epochs` epochs of `windows` windows each."""
        return epochs * (windows * self.window + self.epoch_end) + self.test

    def scaled(self, training: float, evaluation: float) -> "Timing":
        return Timing(self.window * training, self.epoch_end * evaluation, self.test * evaluation)


class _TimeWindows(BuiltInCallback):
    def __init__(self, seconds: float) -> None:
        self.seconds_a_window = 0.0
        self._seconds = seconds
        self._windows = -WARMUP_WINDOWS
        self._start = 0.0

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        self._windows += 1
        if self._windows == 0:
            hardware.synchronize(module.device)
            self._start = time.perf_counter()
        elif self._windows >= _FEWEST_WINDOWS and time.perf_counter() - self._start > self._seconds:
            hardware.synchronize(module.device)
            self.seconds_a_window = (time.perf_counter() - self._start) / self._windows
            trainer.should_stop = True


def measure(config: Config, corpus: Corpus, seconds: float) -> Timing:
    """Times the recipe by training a throwaway model for about `seconds`. It writes no files."""
    options = replace(config.trainer, passed_on={})
    clock = _TimeWindows(seconds)
    loop = {
        "max_epochs": _ENDLESS_EPOCHS,
        "limit_val_batches": 0,
        "accumulate_grad_batches": options.accumulate_grad_batches,
    }
    with borrowed_process(config.threads, options), own_errors():
        module = build_module(config, corpus)
        data = TextDataModule(config, corpus)
        trainer = build_trainer(options, loop, None, [clock])
        trainer.fit(module, data)
        module.to(trainer.strategy.root_device)
        return time_evaluation(module, data).timing(clock.seconds_a_window)


@dataclass(frozen=True)
class Evaluation:
    """Holds the seconds taken by one validation, by an epoch's checkpoints, and by the test."""

    validation: float
    saving: float
    test: float
    data: TextDataModule

    def timing(self, window: float) -> Timing:
        """Returns the timing of a run whose training windows take this many seconds."""
        validations = _validations_an_epoch(self.data.config.trainer, self.data.epochs.count(0), window)
        return Timing(window, validations * self.validation + self.saving, self.test)


def time_evaluation(module: LanguageModelModule, data: TextDataModule) -> Evaluation:
    """Times one window of validation and one of the test. It changes nothing in the module."""
    options = data.config.trainer
    valid = data.val_dataloader()
    test = data.test_dataloader()
    validation = _time_window(module.model, valid) * portion(options.limit_val_batches, len(valid))
    validation *= 1 + sum(len(text.ids) for text in data.corpus.further.values()) / len(data.corpus.ids["valid"])
    testing = _time_window(module.model, test) * portion(options.limit_test_batches, len(test))
    saving = module.results["parameters"] / _SAVED_WEIGHTS_A_SECOND if options.enable_checkpointing else 0.0
    return Evaluation(validation, saving, testing, data)


def _validations_an_epoch(options: TrainerOptions, text_windows: int, seconds_a_window: float) -> float:
    windows = portion(options.limit_train_batches, text_windows)
    interval = options.val_check_interval
    if isinstance(interval, str):
        windows_between = clock_seconds(interval) / seconds_a_window
    else:
        windows_between = interval if isinstance(interval, int) else portion(interval, windows)
    if options.check_val_every_n_epoch is None:
        return windows / max(windows_between, 1)
    return math.ceil(windows / max(windows_between, 1)) / options.check_val_every_n_epoch


def _time_window(model: LanguageModel, windows: Iterable[Window]) -> float:
    """Returns the seconds taken to evaluate one window: the faster of two tries, since the first allocates memory."""
    window = next(iter(windows))
    best = math.inf
    with evaluating(model):
        for _ in range(2):
            start = time.perf_counter()
            total_of(model, [window])
            hardware.synchronize(model.device)
            best = min(best, time.perf_counter() - start)
    return best
