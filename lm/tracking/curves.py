"""Gathers what the plot and the report draw: a validation curve for each setting, with a band over its seeds."""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.text_measure import TextMeasure
from lm.runs import study_record
from lm.runs.experiment import TEXT
from lm.runs.figures import is_blown_up
from lm.runs.monitor import MONITORED
from lm.runs.reading import Run
from lm.runs.settings import key_of
from lm.system.errors import UserError
from lm.tracking.columns import shown_keys
from lm.tracking.groups import by_setting, setting_keys
from lm.tracking.ranking import Ranking

X_LABELS = {"seconds": "seconds of training", "steps": "steps", "tokens": "tokens trained on"}
_Y_LABELS = {"valid_ppl": "validation perplexity", "valid_bits_per_byte": "validation bits per byte"}
HEADROOM = 1.5  # a failed run is drawn only up to this many times the highest point of the others
_DRAWN = "drawn"  # `_with_drawn` puts the figure that is drawn under this key of each point
_COUNTS = ("parameters", "non_embedding_parameters")
_KEYS_OF_THE_SIZE = ("model.parameters", "model.hidden_size", "model.embedding_size", "model.num_layers")
_LOGARITHMIC_SPAN = 8  # Values that span this factor get a logarithmic axis.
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
    is_logarithmic: bool = False  # along x

    def y_range(self) -> tuple[float, float]:
        """Returns the limits of the y axis. Curves that differ only by rounding are drawn as one."""
        values = np.array([value for line in self.lines for value in (*line.band.lowest, *line.band.highest)])
        if not len(values):
            return 0.0, 1.0
        middle = (values.min() + values.max()) / 2
        half = 0.55 * max(values.max() - values.min(), _NARROWEST * abs(middle)) or 1.0
        return float(middle - half), float(middle + half)


def curve_of(run: Run, x: str) -> Curve:
    points = run.results.get("curve", [])
    positions = [point["step" if x == "steps" else x] for point in points]
    return Curve(np.array(positions), np.array([point[_DRAWN] for point in points]))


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


def _label(value_of: Callable[[str], object], keys: Sequence[str]) -> str:
    return ", ".join(f"{key.rpartition('.')[2]}={value_of(key)}" for key in keys)


def _lines(runs: Sequence[Run], figure: str, x: str) -> list[Line]:
    """Returns a line for each setting's finished runs, and then for each unfinished run."""
    keys = shown_keys(runs)
    of_settings = setting_keys(runs)
    runs = [run for run in runs if len(curve_of(run, x).x) or run.status == "diverged"]
    lines = []
    for group in by_setting(runs, figure):
        seeds = group.seeds
        if not seeds:
            continue
        label = _label(group.setting, of_settings)
        if len(seeds) > 1:
            label += f" ({len(seeds)} seeds)"
        lines.append(Line(label, band_of(_at_shared_steps(seeds, x)), has_failed=False))

    highest = max((curve_of(run, x).y.max() for run in runs if not run.has_failed), default=np.inf)
    for run in runs:
        if run.status != "finished":
            curve = curve_of(run, x)
            is_shown = curve.y <= max(HEADROOM * highest, highest)
            band = band_of([Curve(curve.x[is_shown], curve.y[is_shown])])
            lines.append(
                Line(f"{_label(run.settings.get, keys) or run.path.name} ({run.status})", band, run.has_failed)
            )
    return lines


def _with_drawn(run: Run, figure: str) -> Run:
    """Returns a copy of the run whose curve has the figure to draw, and no point that would flatten the chart."""
    points = run.results.get("curve", [])
    if figure == MONITORED:
        curve = [point | {_DRAWN: point[figure]} for point in points if math.isfinite(point.get(figure, math.nan))]
    else:
        words = None if run.results.get("answers") else run.results.get("vocab_size")
        points = [point for point in points if not is_blown_up(point.get("valid_ppl", math.inf), words)]
        convert: Callable[[float], float] = float
        if points and figure == "valid_bits_per_byte":
            convert = TextMeasure(**run.results["measures"]["valid"]).bits_per_byte
        curve = [point | {_DRAWN: convert(point["valid_ppl"])} for point in points]
    return dataclasses.replace(run, results=run.results | {"curve": curve})


def _lines_against(ranking: Ranking, x: str) -> list[Line]:
    """Returns lines of the final metric against `x`, a setting or a parameter count.

    Each line joins the groups of runs that differ only in `x`.
    """
    groups = [group for group in by_setting(ranking.runs, ranking.figure) if group.mean(ranking.figure) is not None]
    places = [group.mean(x) if x in _COUNTS else group.setting(x) for group in groups]
    if not all(type(place) in (int, float) for place in places):
        raise UserError(
            f"--x {x} is not a number in every run; give a numeric setting, or {', '.join([*_COUNTS, *X_LABELS])}"
        )
    others = [key for key in setting_keys(ranking.runs) if key != x]
    commands = [command for run in ranking.runs for command in run.results.get("commands", [])]
    given = {key_of(word) for command in commands for word in command} - set(_KEYS_OF_THE_SIZE if x in _COUNTS else ())
    given -= _tuned_keys(ranking.runs)
    follows_from_x = [key for key in others if key.startswith(("model.", TEXT)) and key not in given | {"model.name"}]
    keys = [key for key in others if key not in follows_from_x]
    if len({(_label(group.setting, keys), place) for group, place in zip(groups, places, strict=True)}) < len(groups):
        keys = others

    points = defaultdict(list)
    for group, place in zip(groups, places, strict=True):
        figures = group.figures(ranking.figure)
        label = _label(group.setting, keys or ["model.name"])
        points[label].append((place, group.mean(ranking.figure), min(figures), max(figures)))
    return [Line(label, Band(*np.array(sorted(own)).T), has_failed=False) for label, own in points.items()]


def _tuned_keys(runs: Sequence[Run]) -> set[str]:
    """Returns the keys that a study has tuned for any of these runs."""
    records = filter(None, map(study_record.read, {run.path.parent for run in runs}))
    return {key for record in records for contestant in record.contestants for key in contestant.tuned}


def chart_of(ranking: Ranking, x: str) -> Chart:
    """Returns the chart of one text's runs. Curves on different texts do not compare."""
    y_label = _Y_LABELS.get(ranking.figure) or ranking.heading(ranking.figure)
    if x not in X_LABELS:
        lines = _lines_against(ranking, x)
        places = [place for line in lines for place in line.band.x]
        return Chart(
            lines, x, y_label, is_logarithmic=bool(places) and 0 < _LOGARITHMIC_SPAN * min(places) <= max(places)
        )
    for run in ranking.runs:
        if x == "seconds" and any(point[x] is None for point in run.results.get("curve", [])):
            raise UserError(f"{run.path} has not recorded its seconds of training; use --x tokens")
    runs = [_with_drawn(run, ranking.figure) for run in ranking.runs]
    return Chart(_lines(runs, ranking.figure, x), X_LABELS[x], y_label)
