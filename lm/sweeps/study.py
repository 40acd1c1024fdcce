"""Runs `experiment=study`: it tunes each contestant, and then trains its best setting with new seeds.

A contestant is one combination of the values that the command line lists, such as one of `model=quick,gru`.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from optuna.distributions import BaseDistribution, FloatDistribution, IntDistribution
from optuna.trial import FrozenTrial

from lm.runs import study_record
from lm.runs.monitor import Monitor
from lm.runs.reading import Run
from lm.runs.settings import key_of, preset
from lm.settings.folder_names import label
from lm.sweeps.one_search import Launch
from lm.sweeps.options import Options
from lm.sweeps.search import Search, result_of
from lm.sweeps.space import (
    PRESETS_OPTIMIZER,
    RECIPE_KEYS,
    Ranges,
    Space,
    check_one_monitor,
    contestants_in,
    holds,
    ranges_around,
)
from lm.system.errors import UserError

_NO_TEST = "++trainer.limit_test_batches=0"
_ROUNDING = 0.005  # the share of its range by which rounding may move a value
_EDGE = 0.05  # the share of a range, at either end


@dataclass
class _Contestant:
    overrides: list[str]  # those that tell it from the others
    space: Space
    search: Search
    final_runs: list[str] = field(default_factory=list)  # folder names; a contestant that has them is no longer tuned


def check_contestants(options: Options, overrides: Sequence[str]) -> list[str]:
    """Refuses what a study cannot vary. Returns the overrides that all its contestants share."""
    of_each, shared = contestants_in(overrides)
    varied = list(map(key_of, [*of_each[0], *Space.of([*options.params, *shared]).ranges]))
    check_one_monitor(varied)
    if "seed" in varied:
        raise UserError(
            "a study chooses its own seeds, so seed cannot vary; set their number with hydra.sweeper.seeds="
        )
    saved = study_record.read(options.folder)
    if saved and (saved.trials, len(saved.seeds), saved.params) != (options.trials, options.seeds, options.params):
        raise UserError("a resumed study keeps its trials, seeds and ranges; give the original values, or use rerun=")
    return shared


class Study:
    """Tunes all contestants in rounds, and then runs the final seeds.

    Each round's values are sampled before it is launched, so the results do not depend on the launcher.
    """

    def __init__(
        self, options: Options, sweep: str, overrides: Sequence[str], monitor: Monitor, seed: int, launch: Launch
    ) -> None:
        assert options.seeds is not None
        self._options = options
        self._launch = launch
        self._seeds = [seed + 1 + place for place in range(options.seeds)]
        of_each, shared = contestants_in(overrides)
        self._figure = Space.of([*options.params, *shared]).figure(monitor)
        self._monitor = monitor
        self._contestants = []
        for own in of_each:
            name = " ".join([options.study_name, *([sweep] if options.address else []), *own])
            space = Space.of([*options.params, *shared, *own])
            self._contestants.append(_Contestant(own, space, Search(options, name, sweep, self._figure)))
        self._take_up_record()

    def _take_up_record(self) -> None:
        saved = study_record.read(self._options.folder)
        if saved is None:
            return
        for contestant, entry in zip(self._contestants, saved.contestants, strict=False):
            contestant.final_runs = entry.runs

    def run(self) -> None:
        count = len(self._contestants)
        trials = self._options.trials
        total = count * (trials + len(self._seeds))
        _say(f"This study makes {total} runs: {trials} trials and {len(self._seeds)} seeds for each contestant")
        self._save()
        # Trial 0 runs alone, because the default ranges are centred on the values that it used.
        starts = [0, *range(1, trials, self._options.side_by_side)]
        for first, end in zip(starts, [*starts[1:], trials], strict=True):
            if self._tune(range(first, end)):
                _say(f"Study: {count * end} of {total} runs are done ({end} of {trials} trials for each contestant)")
        self._test()

    def _ranges(self, contestant: _Contestant) -> Ranges:
        if self._options.params:
            return contestant.space.ranges
        first = contestant.search.trials().get(0)
        defaults = ranges_around(first.user_attrs.get("recipe", {}) if first else {})
        given = set(map(key_of, [*contestant.space.fixed, *contestant.space.ranges]))
        return {key: defaults[key] for key in defaults if key not in given} | contestant.space.ranges

    def _tune(self, numbers: range) -> bool:
        """Runs these trials of every contestant. Returns whether any was left to run."""
        open_trials: list[tuple[_Contestant, FrozenTrial]] = []
        jobs = []
        for number in numbers:
            for place, contestant in enumerate(self._contestants):
                ranges = self._ranges(contestant) if number else {}
                if contestant.final_runs or (trial := contestant.search.begin(number, ranges)) is None:
                    continue
                fixed = [word for word in contestant.space.fixed if key_of(word) != key_of(_NO_TEST)]
                folder = f"hydra.sweep.subdir='{_name_of(place, contestant)}_trial-{number}'"
                jobs.append([*fixed, *_drawn(trial), _NO_TEST, folder, contestant.search.ticket(trial)])
                open_trials.append((contestant, trial))
        runs = self._launch(jobs, numbers[0] * len(self._contestants)) if jobs else []
        for (contestant, trial), run in zip(open_trials, runs, strict=True):
            if trial.user_attrs["trial"] == 0:
                self._note_recipe(contestant, trial, run)
            contestant.search.end(trial, run)
        self._save()
        return bool(jobs)

    def _note_recipe(self, contestant: _Contestant, trial: FrozenTrial, run: Run) -> None:
        keys = [*RECIPE_KEYS, *map(key_of, contestant.space.ranges)]
        recipe = {key: run.settings.get(key) for key in keys}
        recipe[PRESETS_OPTIMIZER] = preset(run.settings.get("model.name")).get("optimizer")
        contestant.search.note(trial, "recipe", recipe)
        contestant.search.note_values(trial, self._ranges(contestant), run.settings)

    def _test(self) -> None:
        jobs = []
        for place, contestant in enumerate(self._contestants):
            if (best := contestant.search.best()) is None:
                continue
            fixed = [word for word in contestant.space.fixed if key_of(word) != "seed"]
            contestant.final_runs = [f"{_name_of(place, contestant)}_seed-{seed}" for seed in self._seeds]
            for seed, folder in zip(self._seeds, contestant.final_runs, strict=True):
                jobs.append([*fixed, *_drawn(best), f"seed={seed}", f"hydra.sweep.subdir='{folder}'"])
        self._save()
        if jobs:
            _say(f"Study: tuning is over. The last {len(jobs)} runs have new seeds, and are tested")
            self._launch(jobs, self._options.trials * len(self._contestants))

    def _save(self) -> None:
        record = study_record.StudyRecord(
            trials=self._options.trials,
            seeds=self._seeds,
            params=self._options.params,
            figure=self._figure if self._figure == "valid_bits_per_byte" else self._monitor.tag,
            is_minimised=self._options.direction == "minimize",
            contestants=list(map(self._entry_of, self._contestants)),
        )
        study_record.write(self._options.folder, record)

    def _entry_of(self, contestant: _Contestant) -> study_record.Contestant:
        over = [trial for _, trial in sorted(contestant.search.trials().items()) if trial.state.is_finished()]
        trials = [study_record.Trial(t.user_attrs["folder"], t.user_attrs["status"], result_of(t)) for t in over]
        ranges = self._ranges(contestant)
        best = contestant.search.best()
        values: dict[str, object] = {}
        if best is not None:
            values = best.user_attrs.get("recipe") or {key_of(key): value for key, value in _values_of(best).items()}
        tuned = {key_of(key): _searched(ranges[key], values.get(key_of(key))) for key in ranges}
        return study_record.Contestant(contestant.overrides, tuned, trials, contestant.final_runs)


def _say(line: str) -> None:
    print(line, file=sys.stderr)


def _name_of(place: int, contestant: _Contestant) -> str:
    return f"{place}{label(contestant.overrides)}"


def _values_of(trial: FrozenTrial) -> dict[str, object]:
    return {key: _rounded(value, trial.distributions[key]) for key, value in sorted(trial.params.items())}


def _rounded(value: Any, distribution: BaseDistribution) -> object:
    """Rounds a sampled value to a few significant digits, so that the table can show exactly the value that ran."""
    if not isinstance(distribution, FloatDistribution) or distribution.step is not None:
        return value
    for digits in range(3, 17):
        short = float(f"{value:.{digits}g}")
        if holds(distribution, short) and abs(short - value) <= _ROUNDING * (distribution.high - distribution.low):
            return short
    return value


def _drawn(trial: FrozenTrial) -> list[str]:
    """Returns the overrides of a trial's values. The first trial is the contestant's own recipe, and has none."""
    if trial.user_attrs["trial"] == 0:
        return []
    return [f"{key}={value}" for key, value in _values_of(trial).items()]


def _searched(distribution: object, value: object) -> study_record.Tuned:
    if not isinstance(distribution, FloatDistribution | IntDistribution):
        return study_record.Tuned(value)
    low, high = distribution.low, distribution.high
    if not isinstance(value, int | float) or low == high:
        return study_record.Tuned(value, low, high)
    if distribution.log and value > 0:
        place = math.log(value / low) / math.log(high / low)
    else:
        place = (value - low) / (high - low)
    # A range that starts at zero cannot be extended downwards.
    is_at_edge = place >= 1 - _EDGE or (place <= _EDGE and low != 0)
    return study_record.Tuned(value, low, high, is_at_edge)
