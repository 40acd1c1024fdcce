"""Gathers what the plot and the report draw: a validation curve for each setting, with a band over its seeds."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lm.data.measure import TextMeasure
from lm.runs.finding import Run
from lm.runs.results import is_blown_up
from lm.system.errors import UserError
from lm.tracking.groups import by_setting, headline_keys, setting_keys
from lm.tracking.ranking import Ranking

X_LABELS = {"seconds": "seconds of training", "steps": "steps", "tokens": "tokens trained on"}
HEADROOM = 1.5  # a failed run is drawn only up to this many times the highest point of the others
_NARROWEST = 0.01  # the least that an axis spans, as a share of its values


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


class Line(NamedTuple):
    label: str
    band: Band  # empty for a failed run with no point to show
    has_failed: bool


class Chart(NamedTuple):
    lines: list[Line]  # the best first, and unfinished runs last
    x_label: str
    y_label: str

    def y_range(self) -> tuple[float, float]:
        """Returns the limits of the y axis. Curves that differ only by rounding are drawn as one."""
        values = np.array([value for line in self.lines for value in (*line.band.lowest, *line.band.highest)])
        if not len(values):
            return 0.0, 1.0
        middle = (values.min() + values.max()) / 2
        half = 0.55 * max(values.max() - values.min(), _NARROWEST * middle)
        return float(middle - half), float(middle + half)


def _position(run: Run, point: dict[str, float], x: str) -> float:
    if x == "steps":
        return point["step"]
    if x == "tokens" and "tokens" not in point:  # the first release did not count them
        return float(point["step"] * run.settings["model.batch_size"] * run.settings["model.bptt"])
    return point[x]


def curve_of(run: Run, x: str) -> Curve:
    points = run.results.get("curve", [])
    positions = [_position(run, point, x) for point in points]
    return Curve(np.array(positions), np.array([point["valid_ppl"] for point in points]))


def band_of(curves: Sequence[Curve]) -> Band:
    """Returns the mean and the range of several seeds' curves.

    Seeds validate at the same steps but at different times, so the nth validations of all are taken together.
    """
    count = min(len(curve.x) for curve in curves)
    x = np.mean([curve.x[:count] for curve in curves], axis=0)
    values = np.array([curve.y[:count] for curve in curves])
    return Band(x, values.mean(axis=0), values.min(axis=0), values.max(axis=0))


def _at_shared_steps(seeds: Sequence[Run], x: str) -> list[Curve]:
    """Returns the seeds' curves at only the steps where all of them validated.

    A run that was stopped and resumed has an extra validation. If fewer than two steps are shared, the curves are left
    whole.
    """
    steps = [curve_of(run, "steps").x for run in seeds]
    shared = sorted(set(steps[0]).intersection(*steps))
    curves = [curve_of(run, x) for run in seeds]
    if len(shared) < 2:
        return curves
    places = [np.searchsorted(own, shared) for own in steps]
    return [Curve(curve.x[place], curve.y[place]) for curve, place in zip(curves, places, strict=True)]


def _label(run: Run, keys: Sequence[str]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={run.settings.get(key)}" for key in keys)


def _lines(runs: Sequence[Run], x: str) -> list[Line]:
    """Returns a line for each setting's finished runs, and then for each unfinished run."""
    keys = headline_keys(runs)
    of_settings = setting_keys(runs)
    runs = [run for run in runs if len(curve_of(run, x).x) or run.status == "diverged"]
    lines = []
    for group in by_setting(runs):
        seeds = group.seeds
        if not seeds:
            continue
        label = _label(seeds[0], [key for key in keys if key in of_settings])
        if len(seeds) > 1:
            label = f"{label} ({len(seeds)} seeds)".strip()
        lines.append(Line(label or seeds[0].path.name, band_of(_at_shared_steps(seeds, x)), has_failed=False))

    highest = max((curve_of(run, x).y.max() for run in runs if not run.has_failed), default=np.inf)
    for run in runs:
        if run.status != "finished":
            curve = curve_of(run, x)
            is_shown = curve.y <= HEADROOM * highest
            band = band_of([Curve(curve.x[is_shown], curve.y[is_shown])])
            lines.append(Line(f"{_label(run, keys) or run.path.name} ({run.status})", band, run.has_failed))
    return lines


def _without_blown_up_points(run: Run) -> Run:
    words = run.results.get("vocab_size")
    curve = [point for point in run.results.get("curve", []) if not is_blown_up(point["valid_ppl"], words)]
    return dataclasses.replace(run, results=run.results | {"curve": curve})


def _in_bits_per_byte(run: Run) -> Run:
    """Returns a copy of the run with bits per byte in place of each validation perplexity.

    A run from wordlm 0.1 lacks the measures needed to convert them, and so gets an empty curve.
    """
    if "valid" not in run.results.get("measures", {}):
        return dataclasses.replace(run, results=run.results | {"curve": []})
    convert = TextMeasure(**run.results["measures"]["valid"]).bits_per_byte
    curve = [point | {"valid_ppl": convert(point["valid_ppl"])} for point in run.results.get("curve", [])]
    figures = {"curve": curve, "valid_ppl": run.figure("valid_bits_per_byte")}
    return dataclasses.replace(run, results=run.results | figures)


def chart_of(ranking: Ranking, x: str) -> Chart:
    """Returns the chart of one text's runs. Curves on different texts do not compare."""
    counts_start_up = any("tokens" not in point for run in ranking.runs for point in run.results.get("curve", []))
    if x == "seconds" and counts_start_up:
        raise UserError("the seconds of a run from wordlm 0.1 include its start-up, and do not compare; use --x tokens")
    runs = list(map(_without_blown_up_points, ranking.runs))
    if ranking.measure == "bits_per_byte":
        return Chart(_lines(list(map(_in_bits_per_byte, runs)), x), X_LABELS[x], "validation bits per byte")
    return Chart(_lines(runs, x), X_LABELS[x], "validation perplexity")
