"""Draws `compare --plot`: a line of validation perplexity for each setting, with a band over its seeds."""

import dataclasses
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lm.data.measure import TextMeasure
from lm.runs.finding import Run
from lm.system.errors import UserError
from lm.system.outputs import Output
from lm.text.printing import printable
from lm.tracking.groups import by_setting, headline_keys, setting_keys
from lm.tracking.plotting import plotting
from lm.tracking.ranking import rankings

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_X_LABELS = {"seconds": "seconds of training", "steps": "steps", "tokens": "tokens trained on"}
_MOST_PANELS = 20
_MOST_LINES = 10  # as many as there are colours


class Curve(NamedTuple):
    x: np.ndarray
    y: np.ndarray


class Band(NamedTuple):
    x: np.ndarray
    mean: np.ndarray
    lowest: np.ndarray
    highest: np.ndarray


def _position(run: Run, point: dict[str, float], x: str) -> float:
    if x == "steps":
        return point["step"]
    if x == "tokens" and "tokens" not in point:  # the first release did not count them
        return float(point["step"] * run.settings["model.batch_size"] * run.settings["model.bptt"])
    return point[x]


def curve_of(run: Run, x: str) -> Curve:
    points = [point for point in run.results.get("curve", []) if math.isfinite(point["valid_ppl"])]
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


def _lines(runs: Sequence[Run], x: str) -> list[tuple[str, Band]]:
    """Returns a label and a band for each setting's finished runs, and then for each unfinished run."""
    keys = headline_keys(runs)
    of_settings = setting_keys(runs)
    runs = [run for run in runs if len(curve_of(run, x).x)]
    lines = []
    for group in by_setting(runs):
        seeds = group.seeds
        if not seeds:
            continue
        label = _label(seeds[0], [key for key in keys if key in of_settings])
        if len(seeds) > 1:
            label = f"{label} ({len(seeds)} seeds)".strip()
        lines.append((label or seeds[0].path.name, band_of(_at_shared_steps(seeds, x))))
    for run in runs:
        if run.status != "finished":
            lines.append((f"{_label(run, keys) or run.path.name} ({run.status})", band_of([curve_of(run, x)])))
    return lines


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


def plot(runs: Sequence[Run], output: Output, x: str | None) -> None:
    """Draws a panel for each text, since curves on different texts do not compare."""
    counts_start_up = any("tokens" not in point for run in runs for point in run.results.get("curve", []))
    if x == "seconds" and counts_start_up:
        raise UserError("the seconds of a run from wordlm 0.1 include its start-up, and do not compare; use --x tokens")
    x = x or ("tokens" if counts_start_up else "seconds")
    of_each_text = rankings(runs)
    panels = []
    for number, ranking in enumerate(of_each_text, start=1):
        by_bits = ranking.measure == "bits_per_byte"
        lines = _lines([_in_bits_per_byte(run) if by_bits else run for run in ranking.runs], x)
        title = f"Text {number} of {len(of_each_text)}" if len(of_each_text) > 1 else ""
        if lines:
            panels.append((lines, title, "validation bits per byte" if by_bits else "validation perplexity"))
    if not panels:
        raise UserError("none of these runs has validated yet, so there is nothing to plot; drop --plot")
    if len(panels) > _MOST_PANELS:
        raise UserError(f"these runs validated on {len(panels)} texts, too many for one plot; name fewer runs")
    with plotting(output, (7.5, 4.5), len(panels)) as all_axes:
        for axes, (lines, title, y_label) in zip(all_axes, panels, strict=True):
            _draw(axes, lines)
            axes.set(title=title, xlabel=_X_LABELS[x], ylabel=y_label, xlim=(0, None))
            axes.grid(alpha=0.3)


def _draw(axes: "Axes", lines: list[tuple[str, Band]]) -> None:
    handles = []
    for _, band in lines[:_MOST_LINES]:
        (line,) = axes.plot(band.x, band.mean, marker=".")
        axes.fill_between(band.x, band.lowest, band.highest, color=line.get_color(), alpha=0.2, linewidth=0)
        handles.append(line)
    labels = [printable(label) for label, _ in lines[:_MOST_LINES]]
    others = [axes.plot(band.x, band.mean, color="lightgray", zorder=1)[0] for _, band in lines[_MOST_LINES:]]
    if others:
        handles.append(others[0])
        labels.append(f"{len(others)} others")
    has_band = any((band.lowest < band.highest).any() for _, band in lines)
    title = "mean, and range over seeds" if has_band else None
    axes.legend(handles, labels, title=title, fontsize="small", title_fontsize="small")
