"""Keeps a run within `minutes=` when the machine slows down, by moving the end of its schedule."""

import math
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from pytorch_lightning import Trainer

from lm.launch.budget import stopwatch
from lm.launch.budget.stopwatch import Timing
from lm.launch.trainer import step_limit
from lm.runs.folder import log
from lm.training import LanguageModelModule, TextDataModule, loop_state
from lm.training.built_in_callback import BuiltInCallback
from lm.training.optim.schedule import last_epoch

# Shares of the budget.
_LAP = 0.03  # between two looks at the clock
_TOO_LATE = 1.06  # a run that would end after this is cut
_TOO_EARLY = 0.92  # a run that was cut, and would now end before this, gets epochs back
_AIM = 0.97

_LAPS_REMEMBERED = 3  # so that a short stall costs no epochs
_FEWEST_WINDOWS = 4  # in a lap
_PLACES = 1000  # a cut is given in thousandths of an epoch


class _Lap(NamedTuple):
    seconds: float
    windows: int


class BudgetKeeper(BuiltInCallback):
    """Times the training windows, and adds to `model.cuts` whenever the run would miss its budget."""

    def __init__(self, minutes: float, data: TextDataModule, on_cut: Callable[[], None]) -> None:
        self._budget = 60 * minutes
        self._data = data
        self._on_cut = on_cut
        self._laps: deque[_Lap] = deque(maxlen=_LAPS_REMEMBERED)
        self._lap = _Lap(0.0, 0)  # the one that is running
        self._window_start: float | None = None  # None after a validation, whose time is no window's
        self._first_timing: Timing | None = None

    def on_validation_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._window_start = None

    def on_train_epoch_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._window_start = None

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._evaluation = stopwatch.time_evaluation(module, self._data)

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        now = module.seconds
        if self._window_start is not None and module.progress.total_windows > stopwatch.WARMUP_WINDOWS:
            self._lap = _Lap(self._lap.seconds + now - self._window_start, self._lap.windows + 1)
        self._window_start = now
        is_over = self._lap.seconds >= _LAP * self._budget and self._lap.windows >= _FEWEST_WINDOWS
        if is_over and not module.is_within_step and trainer.global_step != trainer.max_steps:
            self._laps.append(self._lap)
            self._lap = _Lap(0.0, 0)
            self._keep_budget(trainer, module)

    def _timing(self) -> Timing:
        """Returns the present pace. Validation and the test are taken to have slowed as much as training."""
        window = sum(lap.seconds for lap in self._laps) / sum(lap.windows for lap in self._laps)
        if self._first_timing is None:
            self._first_timing = self._evaluation.timing(window)
        slowing = window / self._first_timing.window
        return self._first_timing.scaled(slowing, slowing)

    def _keep_budget(self, trainer: Trainer, module: LanguageModelModule) -> None:
        ledger = module.ledger
        timing = self._timing()
        now = ledger.seconds
        position = ledger.epochs_done

        def finish(end: float) -> float:
            """Returns the share of the budget that a run takes if it ends at this epoch."""
            training = (end - position) * ledger.windows * timing.window
            validations = (math.ceil(end) - ledger.progress.epoch) * timing.epoch_end
            return (now + training + validations + timing.test) / self._budget

        old_end = last_epoch(module.recipe, ledger.epochs)
        may_lengthen = old_end < ledger.epochs and finish(old_end) < _TOO_EARLY
        if finish(old_end) <= _TOO_LATE and not may_lengthen:
            return
        start = math.ceil(position * _PLACES)
        fewest = math.ceil(_FEWEST_WINDOWS * trainer.accumulate_grad_batches / ledger.windows * _PLACES)
        ends = [place / _PLACES for place in range(start + fewest, ledger.epochs * _PLACES + 1)]
        if not ends or start / _PLACES >= old_end:
            return
        end = max((end for end in ends if finish(end) <= _AIM), default=ends[0])
        is_better = end > old_end if may_lengthen else end < old_end
        if is_better:
            module.cut_schedule(start / _PLACES, end)
            loop_state.set_max_steps(trainer, step_limit(module.config, self._data))
            log.info(f"The machine's speed has changed. To keep the budget, the schedule now ends at epoch {end:g}")
            self._on_cut()
