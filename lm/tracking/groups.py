"""Finds the settings that tell runs apart, and summarises the runs that differ only in seed."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.runs.finding import TEXT_KEY, Run
from lm.runs.settings import SPEED_KEYS

CONFIDENCE = 0.95


def differing_keys(runs: Sequence[Run]) -> list[str]:
    runs = [run for run in runs if run.settings]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    if _count_distinct(runs, "model.cell", "model.cell_equations") == _count_distinct(runs, "model.cell"):
        keys.pop("model.cell_equations", None)  # no cell was edited between runs, so its name says all
    with_text = [run for run in runs if TEXT_KEY in run.settings]
    of_data = [key for key in keys if key.startswith("data.") or key == "init_from"]
    if _count_distinct(with_text, TEXT_KEY, *of_data) == _count_distinct(with_text, *of_data):
        keys.pop(TEXT_KEY, None)  # no text was edited between runs, so the data keys say all
    return [key for key in keys if _count_distinct(runs, key) > 1]


def _count_distinct(runs: Sequence[Run], *keys: str) -> int:
    return len({_values(run, keys) for run in runs})


def _values(run: Run, keys: Sequence[str]) -> tuple[Any, ...]:
    """Returns the run's values for these keys as a hashable tuple. Numbers stay numbers, so that 1 equals 1.0."""
    values = map(run.settings.get, keys)
    return tuple(repr(value) if isinstance(value, list) else value for value in values)


def headline_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys that differ between the runs, except those that merely follow from the choice of preset."""
    of_preset = defaultdict(list)
    for run in runs:
        of_preset[_values(run, ["model.name"])].append(run)
    within = {key for alike in of_preset.values() for key in differing_keys(alike)}
    return [key for key in differing_keys(runs) if key in within or key == "model.name" or not key.startswith("model.")]


class Difference(NamedTuple):
    """Holds the difference of two means, with its confidence interval if each mean is over several seeds."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass
class Group:
    """Holds the runs of one setting, and computes statistics over their seeds."""

    runs: list[Run]

    @property
    def seeds(self) -> list[Run]:
        """The group's finished runs, one for each seed: a seed that was run twice counts once."""
        finished = [run for run in self.runs if run.status == "finished"]
        return list({_values(run, ["seed"]): run for run in finished}.values())

    def figures(self, name: str) -> list[float]:
        return [value for run in self.seeds if (value := run.figure(name)) is not None]

    def mean(self, name: str) -> float | None:
        values = self.figures(name)
        return statistics.fmean(values) if values else None

    def deviation(self, name: str) -> float | None:
        values = self.figures(name)
        return statistics.stdev(values) if len(values) > 1 and max(values) < math.inf else None

    def difference_from(self, other: "Group", name: str) -> Difference | None:
        """Returns this group's mean minus the other's, with Welch's interval, which does not assume equal spreads."""
        own_mean = self.mean(name)
        other_mean = other.mean(name)
        if other is self or own_mean is None or other_mean is None:
            return None
        value = own_mean - other_mean
        errors = []
        counts = []
        for group in (self, other):
            deviation = group.deviation(name)
            if deviation is None:
                return Difference(value)
            counts.append(len(group.figures(name)))
            errors.append(deviation / math.sqrt(counts[-1]))
        margin = _margin(errors, counts)
        return Difference(value, value - margin, value + margin)


def _margin(errors: list[float], counts: list[int]) -> float:
    """Returns half the confidence interval's width, from the standard error and the size of each sample."""
    from scipy.special import stdtrit

    joint_error = math.hypot(*errors)
    if joint_error == 0:
        return 0.0
    freedom = 1 / sum((error / joint_error) ** 4 / (count - 1) for error, count in zip(errors, counts, strict=True))
    return joint_error * float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def setting_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys that tell one setting from another: those that differ between the runs, except the seed.

    Keys that affect only speed count only if they are being compared, which shows as runs that differ in nothing else.
    A resumed sweep may have changed one along the way.
    """
    keys = [key for key in differing_keys(runs) if key != "seed"]
    learning = [key for key in keys if key not in SPEED_KEYS]
    if _count_distinct(runs, "seed", *learning) == _count_distinct(runs, "seed", *keys):
        return learning
    return keys


def by_setting(runs: Sequence[Run], measure: str = "ppl") -> list[Group]:
    """Groups the runs by setting, and returns the groups with the best mean validation figure first."""
    keys = setting_keys(runs)
    alike = defaultdict(list)
    for run in runs:
        alike[_values(run, keys) if run.settings else None].append(run)
    groups = map(Group, alike.values())
    return sorted(groups, key=lambda group: (not group.seeds, group.mean(f"valid_{measure}") or math.inf))
