"""Runs `experiment=optuna`, a single search. A list on the command line gives choices for the sampler."""

import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any

import yaml
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from lm.runs.finding import run_folders
from lm.runs.monitor import Monitor
from lm.runs.reading import Run, read_run
from lm.sweeps.options import Options
from lm.sweeps.search import Search
from lm.sweeps.space import Ranges, Space
from lm.system import atomic

# Takes the overrides of each job and the number of the first job, runs the jobs, and returns their outcomes.
Launch = Callable[[Sequence[Sequence[str]], int], list[Run]]


def run_search(options: Options, sweep: str, overrides: Sequence[str], monitor: Monitor, launch: Launch) -> None:
    space = Space.of([*options.params, *overrides])
    search = Search(options, options.study_name, sweep, space.figure(monitor))
    _adopt_folders(search, options, space.ranges)
    for first in range(0, options.trials, options.side_by_side):
        numbers = range(first, min(first + options.side_by_side, options.trials))
        trials = {number: trial for number in numbers if (trial := search.begin(number, space.ranges))}
        # Hydra's launchers number their jobs consecutively, so each consecutive group is launched separately.
        for is_open, neighbours in itertools.groupby(numbers, trials.__contains__):
            if is_open:
                _run_in_a_row([trials[number] for number in neighbours], search, space, launch)
    if (best := search.best()) is not None:
        results = {"name": "optuna", "best_params": best.params, "best_value": best.value}
        atomic.write_text(options.folder / "optimization_results.yaml", yaml.safe_dump(results, sort_keys=False))


def _run_in_a_row(trials: Sequence[FrozenTrial], search: Search, space: Space, launch: Launch) -> None:
    """Runs consecutively numbered trials, and reports each outcome to the search."""
    jobs = []
    for trial in trials:
        drawn = [f"{key}={trial.params[key]}" for key in space.ranges if key in trial.params]
        jobs.append([*drawn, *space.fixed, search.ticket(trial)])
    for trial, run in zip(trials, launch(jobs, trials[0].user_attrs["trial"]), strict=True):
        search.end(trial, run)


def _adopt_folders(search: Search, options: Options, ranges: Ranges) -> None:
    """Adds to the Optuna study the trials that exist only as folders, as in an old search without a journal."""
    known = search.trials()
    found = {}
    for run in map(read_run, run_folders(options.folder)):
        origin = re.fullmatch(r"trial (\d+): (.*)", run.results.get("origin", ""))
        if origin and int(origin[1]) not in known:
            found[int(origin[1])] = (run, f",{origin[2]},")
    for number, (run, overrides) in sorted(found.items()):
        params = {key: _value_in(overrides, key, distribution) for key, distribution in ranges.items()}
        trial = search.begin(number, ranges, {key: value for key, value in params.items() if value is not None})
        told = run.path / "objective.txt"  # Release 0.3 saved each trial's objective value here.
        if trial is not None and told.is_file():
            search.end(trial, run, float(told.read_text()))


def _value_in(overrides: str, key: str, distribution: BaseDistribution) -> Any:
    """Returns a key's value in `overrides`, a string of the form ",a=1,b=2,", or None if it is not there."""
    if isinstance(distribution, CategoricalDistribution):
        return next((choice for choice in distribution.choices if f",{key}={choice}," in overrides), None)
    found = re.search(rf",{re.escape(key)}=([-+.\de]+),", overrides)
    return found and distribution.to_external_repr(float(found[1]))
