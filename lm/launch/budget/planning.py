"""Chooses the width and the length of a run so that it takes `minutes`."""

import functools
import itertools
import math
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from lm.data.corpus import Corpus
from lm.launch.budget import scaling, stopwatch
from lm.launch.budget.open_keys import open_keys, with_choices
from lm.launch.budget.stopwatch import Timing
from lm.launch.prepare import check_machine
from lm.model import sizes
from lm.system.errors import UserError
from lm.training import Config
from lm.training.config import Recipe
from lm.training.epochs import check_batches, epochs_of
from lm.training.trainer_options import portion

_MOST_TIMINGS = 3
_FIRST_TIMING_SECONDS = 0.5
_TIMED_SHARE = 0.02  # of the budget, for each later timing
_LONGEST_TIMING_SECONDS = 15
_NEAR_WIDTH = 0.15  # a width within this share of one that was timed needs no timing of its own
_WIDTH_FOR_AN_EPOCH = 0.8  # one more epoch is worth narrowing a model to this share
_USED_SHARE = 0.95  # the rest is for logging, saving the model and exiting
_SLACK = 0.02  # of the budget, since widths and epochs come in steps
_TOLERATED_OVERRUN = 0.05
_FEWEST_WINDOWS = 200  # A run with fewer windows would be little more than its warm-up.
# A step's other costs, as the floating-point operations that take as long. They only scale a timing to another width.
_WORK_OF_AN_UPDATE = 250  # for each weight
_WORK_OF_PYTHON = 1.5e9


class _Plan(NamedTuple):
    width: int
    epochs: int
    windows: int  # in each epoch


class _Work(NamedTuple):
    window: float  # floating-point operations to train on one window
    token: float  # floating-point operations for one token with the full softmax


def fit_to_minutes(config: Config, corpus: Corpus, started: float) -> Config:
    """Fits the run to its time budget by choosing the keys that the user has left open.

    The budget runs from `started`, a reading of `time.monotonic`.
    """
    tokens = len(corpus.ids["train"])
    if scaling.is_large(tokens):
        config = with_choices(config, scaling.batches(tokens))
    planner = _Planner(config, corpus, started)
    plan = planner.plan()
    trainer = config.trainer
    if plan.windows < planner.epoch_windows:
        trainer = replace(trainer, limit_train_batches=plan.windows)
    return replace(config, model=planner.recipe(plan), trainer=trainer)


class _Planner:
    def __init__(self, config: Config, corpus: Corpus, started: float) -> None:
        options = config.trainer
        assert config.minutes is not None
        if options.distributed:
            raise UserError("minutes= times one process; drop it or the other devices, and give model.epochs")
        if options.max_epochs == -1:
            raise UserError("minutes= ends the run, and trainer.max_epochs=-1 would not; drop one of the two")
        if config.model.cuts:
            raise UserError("minutes= chooses model.cuts; drop one of the two")
        self._given = config
        self._open = open_keys(config)
        self._minutes = config.minutes
        self._budget = 60 * config.minutes
        self._started = started
        self._given_width = config.model.hidden_size
        self._given_epochs = options.max_epochs or config.model.epochs
        # Epochs may be shortened only with rotation: without it they would all leave out the same text.
        counts_windows = options.limit_train_batches is not None or isinstance(options.val_check_interval, int)
        self._may_cut_epochs = (config.model.rotate or config.data.by_line) and not counts_windows
        self._corpus = corpus
        check_batches(config, self._corpus, processes=1)
        epochs = epochs_of(config, corpus)
        self._text_windows = epochs.count(0)
        self._text_tokens = len(self._corpus.ids["train"])
        may_be_one_epoch = "epochs" in self._open or self._given_epochs == 1
        self._may_leave_text_out = scaling.is_large(self._text_tokens) and self._may_cut_epochs and may_be_one_epoch
        self._most_epochs = max(scaling.most_epochs(self._text_tokens), self._given_epochs)
        self._window_tokens = epochs.window_tokens
        self._windows_in_step = options.accumulate_grad_batches
        self._works: dict[int, _Work] = {}  # by width
        self.epoch_windows = portion(options.limit_train_batches, self._text_windows)

    def _seconds_left(self) -> float:
        return _USED_SHARE * self._budget - (time.monotonic() - self._started)

    def recipe(self, plan: _Plan) -> Recipe:
        """Returns the given recipe, with its open keys chosen for this plan."""
        width, epochs, windows = plan
        model = self._given.model
        chosen: dict[str, Any] = {
            "epochs": epochs,
            "lr": scaling.rate(width, self._text_tokens),
            **scaling.shape(width),
        }
        lr = chosen["lr"] if "lr" in self._open else model.lr
        passes = epochs * windows / self._text_windows
        chosen |= scaling.regularisers(self._text_tokens, passes, self._text_windows / self._windows_in_step, lr)
        chosen |= _step_schedule(model, epochs)
        return with_choices(self._given, chosen).model

    def plan(self) -> _Plan:
        seconds = min(_TIMED_SHARE * self._budget, _LONGEST_TIMING_SECONDS)
        if "hidden_size" in self._open:
            return self._plan_width(seconds)
        return self._plan_length(self._measure(self._given_width, seconds))

    def _plan_width(self, seconds: float) -> _Plan:
        """Times a width, guesses the best from that, and times the guess, until it is near the width that was timed."""
        timed_width = scaling.QUICK_WIDTH
        timing = self._measure(timed_width, min(seconds, _FIRST_TIMING_SECONDS))
        plan = self._widest_plan(timed_width, timing)
        for _ in range(_MOST_TIMINGS - 1):
            timed_width = plan.width
            timing = self._measure(timed_width, seconds)
            plan = self._widest_plan(timed_width, timing)
            if abs(plan.width / timed_width - 1) < _NEAR_WIDTH:
                break
        self._check_suffices(plan, self._guess(plan.width, timed_width, timing))
        return plan

    def _widest_plan(self, timed_width: int, timing: Timing) -> _Plan:
        """Returns the widest plan that fits the time left, as estimated from one timing.

        The widest model that has time for all the epochs it should train for decides the number of epochs. The width is
        then chosen to fill the time. On a large text the plan may cover only part of an epoch, because a wide model
        that reads part of the text beats a narrow one that reads all of it.
        """

        def fits(width: int, epochs: int) -> bool:
            seconds = self._guess(width, timed_width, timing).total(epochs, self.epoch_windows)
            return seconds <= self._seconds_left() + _SLACK * self._budget

        def widest(has_time: Callable[[int], bool]) -> int:
            useful = (width for width in scaling.WIDTHS if not self._outgrows_text(width))
            return max(itertools.takewhile(has_time, useful), default=scaling.WIDTHS[0])

        def fitting_windows(width: int) -> int:
            return self._fitting_windows(self._guess(width, timed_width, timing))

        if self._may_leave_text_out:
            width = widest(lambda width: fitting_windows(width) >= self._wanted_windows(width))
            windows = max(fitting_windows(width), self._wanted_windows(width))
            if windows < self.epoch_windows:
                return _Plan(width, 1, windows)

        ideal = widest(lambda width: fits(width, self._wanted_epochs(width)))
        epochs = self._given_epochs
        if "epochs" in self._open:
            narrowest = widest(lambda width: width <= _WIDTH_FOR_AN_EPOCH * ideal)
            epochs = min(self._wanted_epochs(ideal) + 1, self._most_epochs)
            while epochs > 1 and not fits(narrowest, epochs):
                epochs -= 1
        plan = _Plan(widest(lambda width: fits(width, epochs)), epochs, self.epoch_windows)

        for preset in self._presets():
            seconds = self._guess(preset.width, timed_width, timing).total(preset.epochs, preset.windows)
            falls_short = plan.width < preset.width or plan.epochs < preset.epochs
            if falls_short and self._is_tolerated(seconds):
                width = widest(functools.partial(fits, epochs=preset.epochs))
                plan = preset._replace(width=max(width, preset.width))
        return plan

    def _presets(self) -> list[_Plan]:
        """Returns `quick` and `strong` as plans for this text. If one of them has time, no plan is less than it."""
        if "epochs" not in self._open:
            return []
        return [
            _Plan(width, min(epochs, self._most_epochs), self.epoch_windows)
            for width, epochs in scaling.presets(self._text_tokens)
            if not self._outgrows_text(width)
        ]

    def _is_tolerated(self, seconds: float) -> bool:
        """Returns whether a run that takes this long from now on ends near enough to its budget."""
        return time.monotonic() - self._started + seconds <= (1 + _TOLERATED_OVERRUN) * self._budget

    def _fitting_windows(self, timing: Timing) -> int:
        """Returns how many windows a run of one epoch has time for."""
        return math.floor((self._seconds_left() - timing.total(1, 0)) / timing.window)

    def _wanted_windows(self, width: int) -> int:
        return math.ceil(scaling.wanted_tokens(width, self._text_tokens) / self._window_tokens)

    def _wanted_epochs(self, width: int) -> int:
        if "epochs" not in self._open:
            return self._given_epochs
        epochs = round(self._wanted_windows(width) / self.epoch_windows)
        return min(max(epochs, 1), self._most_epochs)

    def _outgrows_text(self, width: int) -> bool:
        most_tokens = self._most_epochs * self._text_tokens
        return width > scaling.QUICK_WIDTH and scaling.wanted_tokens(width, self._text_tokens) > most_tokens

    def _plan_length(self, timing: Timing) -> _Plan:
        """Chooses the number of epochs, and the windows in each, when the width is fixed."""
        left = self._seconds_left()
        windows = self._fitting_windows(timing)
        if self._may_leave_text_out and _FEWEST_WINDOWS <= windows < self.epoch_windows:
            return _Plan(self._given_width, 1, windows)
        epochs = self._given_epochs
        if "epochs" in self._open:
            fitting = (left + _SLACK * self._budget - timing.test) / (timing.total(1, self.epoch_windows) - timing.test)
            epochs = min(max(math.floor(fitting), 1), self._most_epochs)
        whole = _Plan(self._given_width, epochs, self.epoch_windows)
        self._check_suffices(whole, timing)
        is_short = timing.total(epochs, self.epoch_windows) < left - _SLACK * self._budget
        if "epochs" in self._open and self._may_cut_epochs and is_short and epochs < self._most_epochs:
            windows = math.floor((left - timing.total(epochs + 1, 0)) / timing.window / (epochs + 1))
            if (epochs + 1) * windows > epochs * self.epoch_windows:  # false if the extra validation uses up the gain
                return _Plan(self._given_width, epochs + 1, windows)
        return whole

    def _config(self, width: int) -> Config:
        plan = _Plan(width, self._wanted_epochs(width), self.epoch_windows)
        return replace(self._given, model=self.recipe(plan))

    def _measure(self, width: int, seconds: float) -> Timing:
        config = self._config(width)
        check_machine(config, self._corpus)
        return stopwatch.measure(config, self._corpus, seconds)

    def _guess(self, width: int, timed_width: int, timing: Timing) -> Timing:
        work = self._work(width)
        timed_work = self._work(timed_width)
        return timing.scaled(training=work.window / timed_work.window, evaluation=work.token / timed_work.token)

    def _work(self, width: int) -> _Work:
        if width not in self._works:
            recipe = self._config(width).model
            words = len(self._corpus.vocabulary)
            network = sizes.outline(recipe, words)
            products = self._window_tokens * sizes.training_flops(network, recipe.output_words(words))
            window = products + _WORK_OF_AN_UPDATE * sizes.count_weights(network) + _WORK_OF_PYTHON
            self._works[width] = _Work(window, token=sizes.training_flops(network, words))
        return self._works[width]

    def _check_suffices(self, plan: _Plan, timing: Timing) -> None:
        seconds = timing.total(plan.epochs, plan.windows)
        if self._is_tolerated(seconds):
            return
        needed = time.monotonic() - self._started + seconds
        usable_share = _USED_SHARE - (_MOST_TIMINGS - 1) * _TIMED_SHARE
        least = math.ceil(10 * needed / usable_share / 60) / 10
        raise UserError(
            f"minutes={self._minutes:g} is too little for this text and recipe here; use minutes={least:g} or more"
        )


def _step_schedule(model: Recipe, epochs: int) -> dict[str, float]:
    """Fits the step schedule to `epochs`, keeping the share of epochs at the full rate, and the last rate."""
    falling = model.epochs - model.flat_epochs
    if falling <= 0:
        return {"flat_epochs": epochs}
    flat = min(epochs - 1, round(model.flat_epochs * epochs / model.epochs))
    return {"flat_epochs": flat, "decay": round(model.decay ** (falling / (epochs - flat)), 6)}
