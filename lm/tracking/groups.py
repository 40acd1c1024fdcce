"""Pools the runs of one experiment over their seeds."""

import functools
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.runs import key_table
from lm.runs.reading import Run
from lm.system.fields import Role
from lm.tracking.columns import count_distinct, shown_keys

CONFIDENCE = 0.95


class Difference(NamedTuple):
    """Holds the difference of two means, with its confidence interval if each mean is over several seeds."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass
class Group:
    """Holds the runs of one setting, and computes statistics over their seeds."""

    runs: list[Run]

    @functools.cached_property
    def seeds(self) -> list[Run]:
        """The group's finished runs, one for each seed. If a seed ran twice, the run tested on more tokens is used."""
        finished = sorted((run for run in self.runs if run.status == "finished"), key=_test_tokens)
        return list({run.settings.get("seed"): run for run in finished}.values())

    @property
    def is_baseline(self) -> bool:
        return any(run.is_baseline for run in self.runs)

    def values(self, key: str) -> list[Any]:
        """Returns the group's distinct values for a key. A key that affects training has only one."""
        values = [run.settings.get(key) for run in self.seeds or self.runs]
        return [value for _, value in sorted({repr(value): value for value in values}.items())]

    def setting(self, key: str) -> Any:
        values = self.values(key)
        return values[0] if len(values) == 1 else " or ".join(map(str, values))

    def measured(self, name: str) -> str | None:
        """Returns the measurement hash of a metric, taken from the seed that was tested on the most tokens."""
        having = [run for run in self.seeds if run.figure(name) is not None]
        return max(having, key=_test_tokens).measured(name) if having else None

    def figures(self, name: str) -> list[float]:
        """Returns the seeds' figures, without any that was measured in another way than the group's."""
        measured = self.measured(name)
        alike = [run for run in self.seeds if run.measured(name) == measured]
        return [value for run in alike if (value := run.figure(name)) is not None]

    def mean(self, name: str) -> float | None:
        values = self.figures(name)
        return statistics.fmean(values) if values else None

    def deviation(self, name: str) -> float | None:
        values = self.figures(name)
        return statistics.stdev(values) if len(values) > 1 and all(map(math.isfinite, values)) else None

    def difference_from(self, other: "Group", name: str) -> Difference | None:
        """Returns this group's mean minus the other's, if both were measured alike.

        The interval is Welch's, which does not assume equal spreads.
        """
        own_mean = self.mean(name)
        other_mean = other.mean(name)
        if other is self or own_mean is None or other_mean is None or self.measured(name) != other.measured(name):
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


def _test_tokens(run: Run) -> int:
    return run.results.get("test_tokens") or 0


def _margin(errors: list[float], counts: list[int]) -> float:
    """Returns half the confidence interval's width, from the standard error and the size of each sample."""
    from scipy.special import stdtrit

    joint_error = math.hypot(*errors)
    if joint_error == 0:
        return 0.0
    freedom = 1 / sum((error / joint_error) ** 4 / (count - 1) for error, count in zip(errors, counts, strict=True))
    return joint_error * float(stdtrit(freedom, (1 + CONFIDENCE) / 2))


def by_setting(runs: Sequence[Run], figure: str = "valid_ppl") -> list[Group]:
    """Groups the runs by experiment, and returns the groups with the best mean of `figure` first.

    If one seed was run with several speed settings, such as two backends, each setting gets its own group.
    A study's best trial is not pooled with its final runs, because selecting it has biased its score.
    """
    by_experiment = defaultdict(list)
    for run in runs:
        by_experiment[run.results.get("experiment") or run.path, run.is_tuning].append(run)
    groups: list[Group] = []
    for alike in by_experiment.values():
        seeds = count_distinct(alike, "seed")
        compared = [key for key in key_table.keys_that_are(Role.SPEED) if count_distinct(alike, "seed", key) > seeds]
        by_speed = defaultdict(list)
        for run in alike:
            by_speed[repr([run.settings.get(key) for key in compared])].append(run)
        groups += map(Group, by_speed.values())
    return sorted(groups, key=lambda group: (not group.seeds, group.runs[0].monitor.cost(group.mean(figure))))


def setting_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys that tell one group of these runs from another. A lone group is named by its preset."""
    groups = [group for group in by_setting(runs) if group.runs[0].settings]
    keys = [key for key in shown_keys(runs) if key != "seed"]
    distinct = {key: len({repr(group.values(key)) for group in groups}) for key in keys}
    most_telling_first = sorted(keys, key=lambda key: (key != "model.name", -distinct[key]))
    return [key for key in most_telling_first if distinct[key] > 1] or ["model.name"]
