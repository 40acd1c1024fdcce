"""Chooses the width and the length of a run so that it takes `minutes`."""

import copy
import math
import time
from collections.abc import Collection
from typing import Any

from lm.data.corpus import Corpus
from lm.launch.budget import scaling, stopwatch
from lm.launch.budget.stopwatch import Timing
from lm.launch.prepare import check_machine
from lm.launch.trainer_options import parse_config, parse_trainer, portion
from lm.runs.settings import Settings, read_conf
from lm.system.errors import UserError
from lm.training import Config, TextDataModule
from lm.training.datamodule import check_batches
from lm.training.initialisation import training_corpus

_SCALED_PRESET = "quick"
_MOST_TIMINGS = 3
_FIRST_TIMING_SECONDS = 0.5
_TIMED_SHARE = 0.03  # of the budget, for each later timing
_LONGEST_TIMING_SECONDS = 15
_NEAR_ENOUGH = 0.25  # a width whose run is this far from its best length is not worth another timing
_USED_SHARE = 0.97  # the rest is for logging, saving the model and exiting
_SLACK = 0.02  # whole epochs that fill the time this nearly are not cut by `limit_train_batches`
_TOLERATED_OVERRUN = 0.05
_WORK_OF_AN_UPDATE = 100  # for each weight, in multiply-adds; only for a first guess at another width


def fit_to_minutes(settings: Settings, overridden: Collection[str], started: float) -> None:
    """Changes the keys of `settings` that the user has left open. The budget runs from the monotonic time `started`."""
    planner = _Planner(settings, overridden, started)
    width, timing = planner.choose_width()
    epochs, windows = planner.choose_length(width, timing)
    settings["model"] = planner.recipe(width, epochs, windows)
    if windows < planner.epoch_windows:
        settings["trainer"]["limit_train_batches"] = windows


def as_overrides(config: Config) -> str:
    """What repeats a planned run, in place of `minutes=`."""
    keys = scaling.KEYS if config.model.name == _SCALED_PRESET else ("epochs",)
    if config.model.schedule == "step":
        keys += ("flat_epochs", "decay")
    values = {f"model.{key}": getattr(config.model, key) for key in keys}
    values |= {f"trainer.{key}": config.trainer[key] for key in ("limit_train_batches", "precision")}
    return " ".join(f"{key}={value}" for key, value in values.items() if value is not None)


def _open_keys(settings: Settings, overridden: Collection[str]) -> set[str]:
    """Another preset is the user's choice as a whole, and only its length is open."""
    model = settings["model"]
    keys = {"epochs"}
    if model["name"] == _SCALED_PRESET:
        preset = read_conf("config")["model"] | read_conf(f"model/{_SCALED_PRESET}")
        keys = {key for key in scaling.KEYS if model[key] == preset[key]}
    if model["schedule"] == "step":
        keys |= {"flat_epochs", "decay"}
    if model["optimizer"] != "adamw":  # the rules for these are AdamW's
        keys -= {"lr", "weight_decay"}
    if settings["init_from"] is not None:
        keys -= {"hidden_size", "embedding_size"}
    if settings["trainer"]["max_epochs"] is not None:
        keys -= {"epochs"}
    return {key for key in keys if f"model.{key}" not in overridden}


class _Planner:
    def __init__(self, settings: Settings, overridden: Collection[str], started: float) -> None:
        config = parse_config(settings)
        options, _ = parse_trainer(config.trainer)
        assert config.minutes is not None
        if options.distributed:
            raise UserError("minutes= times one process; drop it or the other devices, and give model.epochs")
        if options.max_epochs == -1:
            raise UserError("minutes= ends the run, and trainer.max_epochs=-1 would not; drop one of the two")
        self._settings = settings
        self._open = _open_keys(settings, overridden)
        self._minutes = config.minutes
        self._budget = 60 * config.minutes
        self._started = started
        self._given_width = config.model.hidden_size
        self._given_epochs = options.max_epochs or config.model.epochs
        # Without rotation, cut epochs would all leave out the same text.
        counts_windows = options.limit_train_batches is not None or isinstance(options.val_check_interval, int)
        self._may_cut_epochs = config.model.rotate and not counts_windows
        self._corpus: Corpus = training_corpus(config)
        check_batches(config.model, self._corpus, processes=1)
        self._text_windows = len(TextDataModule(config, self._corpus).epoch_edges(0)) - 1
        self._text_tokens = len(self._corpus.ids["train"])
        self._most_epochs = max(scaling.most_epochs(self._text_tokens), self._given_epochs)
        self._window_tokens = config.model.batch_size * config.model.bptt
        self._windows_in_step = options.accumulate_grad_batches
        self.epoch_windows = portion(options.limit_train_batches, self._text_windows)

    def _seconds_left(self) -> float:
        return _USED_SHARE * self._budget - (time.monotonic() - self._started)

    def recipe(self, width: int, epochs: int, windows: int) -> Settings:
        """The `model` section for `epochs` epochs of `windows` windows."""
        model: Settings = copy.deepcopy(self._settings["model"])
        chosen: dict[str, Any] = {"epochs": epochs, "lr": scaling.rate(width), **scaling.shape(width)}
        lr = chosen["lr"] if "lr" in self._open else model["lr"]
        passes = epochs * windows / self._text_windows
        chosen |= scaling.regularisers(self._text_tokens, passes, self._text_windows / self._windows_in_step, lr)
        chosen |= _step_schedule(model, epochs)
        return model | {key: value for key, value in chosen.items() if key in self._open}

    def _config(self, width: int) -> Config:
        return parse_config(
            self._settings | {"model": self.recipe(width, self._best_epochs(width), self.epoch_windows)}
        )

    def _best_windows(self, width: int) -> float:
        """In the whole run."""
        if "epochs" not in self._open:
            return self._given_epochs * self.epoch_windows
        wanted = scaling.wanted_tokens(width) / self._window_tokens
        return min(max(wanted, self.epoch_windows), self._most_epochs * self.epoch_windows)

    def _outgrows_text(self, width: int) -> bool:
        most_tokens = self._most_epochs * self._text_tokens
        return width > scaling.QUICK_WIDTH and scaling.wanted_tokens(width) > most_tokens

    def _best_epochs(self, width: int) -> int:
        return math.ceil(self._best_windows(width) / self.epoch_windows)

    def _best_seconds(self, width: int, timing: Timing) -> float:
        return timing.total(self._best_epochs(width), self._best_windows(width))

    def _work(self, width: int) -> float:
        recipe = self._config(width).model
        words = len(self._corpus.vocabulary)
        products = self._window_tokens * recipe.training_flops(recipe.output_words(words)) / 2
        return products + _WORK_OF_AN_UPDATE * recipe.weights(words)

    def _measure(self, width: int, seconds: float) -> Timing:
        config = self._config(width)
        check_machine(config, self._corpus)
        return stopwatch.measure(config, self._corpus, seconds)

    def choose_width(self) -> tuple[int, Timing]:
        """Times a width, guesses a better one from that, and times that one."""
        seconds = min(_TIMED_SHARE * self._budget, _LONGEST_TIMING_SECONDS)
        if "hidden_size" not in self._open:
            return self._given_width, self._measure(self._given_width, seconds)
        width = scaling.QUICK_WIDTH
        timing = self._measure(width, min(seconds, _FIRST_TIMING_SECONDS))
        for _ in range(_MOST_TIMINGS - 1):
            width = self._widest_that_fits(width, timing)
            timing = self._measure(width, seconds)
            if self._is_settled(width, timing):
                break
        return width, timing

    def _widest_that_fits(self, timed_width: int, timing: Timing) -> int:
        timed_work = self._work(timed_width)
        widest = scaling.WIDTHS[0]
        for width in scaling.WIDTHS:
            guess = timing.scaled(self._work(width) / timed_work)
            if self._outgrows_text(width) or self._best_seconds(width, guess) > self._seconds_left():
                break
            widest = width
        return widest

    def _is_settled(self, width: int, timing: Timing) -> bool:
        if self._widest_that_fits(width, timing) == width:
            return True
        if "epochs" not in self._open or timing.total(1, self.epoch_windows) > self._seconds_left():
            return False
        return abs(self._best_seconds(width, timing) - self._seconds_left()) < _NEAR_ENOUGH * self._seconds_left()

    def choose_length(self, width: int, timing: Timing) -> tuple[int, int]:
        """The epochs, and the windows in each."""
        left = self._seconds_left()
        fewest = 1 if "epochs" in self._open else self._given_epochs
        self._check_suffices(timing.total(fewest, fewest * self.epoch_windows) - left)
        if "epochs" not in self._open:
            return fewest, self.epoch_windows
        whole_epochs = (left - timing.test) / (self.epoch_windows * timing.window + timing.epoch_end)
        if whole_epochs >= self._most_epochs:
            return self._most_epochs, self.epoch_windows
        fitting = max(1, math.floor(whole_epochs * (1 + _SLACK)))
        if not self._may_cut_epochs or whole_epochs < fitting * (1 + _SLACK):
            return fitting, self.epoch_windows
        epochs = math.ceil(whole_epochs)
        windows = (left - timing.total(epochs, 0)) / timing.window / epochs
        return epochs, max(1, round(windows))

    def _check_suffices(self, overrun: float) -> None:
        if overrun <= (1 - _USED_SHARE + _TOLERATED_OVERRUN) * self._budget:
            return
        needed = _USED_SHARE * self._budget + overrun
        usable_share = _USED_SHARE - (_MOST_TIMINGS - 1) * _TIMED_SHARE
        least = math.ceil(10 * needed / usable_share / 60) / 10
        raise UserError(
            f"minutes={self._minutes:g} is too little for this text and recipe here; use minutes={least:g} or more"
        )


def _step_schedule(model: Settings, epochs: int) -> dict[str, float]:
    """It keeps its shape: the same share of the epochs at the full rate, and the same last rate."""
    falling = model["epochs"] - model["flat_epochs"]
    if falling <= 0:
        return {"flat_epochs": epochs}
    flat = min(epochs - 1, round(model["flat_epochs"] * epochs / model["epochs"]))
    return {"flat_epochs": flat, "decay": round(model["decay"] ** (falling / (epochs - flat)), 6)}
