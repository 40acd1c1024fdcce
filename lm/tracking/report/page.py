"""Writes the report: one file that needs no network, with the settings, the curves and the runs of each text."""

import html
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from lm.runs.finding import Run
from lm.system import package
from lm.system.outputs import Kind, Output
from lm.tracking import compare
from lm.tracking.curves import Chart, chart_of
from lm.tracking.groups import Group, by_setting, headline_keys, setting_keys
from lm.tracking.ranking import Ranking, rankings
from lm.tracking.report.anonymous import commands_of, without_paths

REPORT = Kind("a report by wordlm compare", (b"<!doctype html>",), b'<meta name="generator" content="wordlm compare">')


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what a column of figures is sorted by


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


def write_report(runs: Sequence[Run], folders: Sequence[Path], output: Output, x: str) -> None:
    """Writes the report of the runs that were found under `folders`."""
    names = _names_of(runs, folders)
    keys = headline_keys(runs)
    of_each_text = rankings(runs)
    sections = []
    for number, ranking in enumerate(of_each_text, start=1):
        ranking = ranking._replace(runs=without_paths(ranking.runs))
        section = {
            "caption": compare.caption_of(ranking, number, len(of_each_text)),
            "failed": [f"{names[run.path]} ({run.status})" for run in ranking.runs if run.has_failed],
            "settings": _table_of_settings(ranking, keys),
            "chart": _as_data(chart_of(ranking, x)),
            "runs": _table_of_runs(ranking, names),
        }
        sections.append(section)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html").render(
        sections=sections,
        count=len(runs),
        version=package.VERSION,
        seeds_caption=compare.SEEDS_CAPTION,
        plotly=Markup(get_plotlyjs()),
    )
    with output.replacing() as file:
        file.write(page.encode(errors="replace"))


def _names_of(runs: Sequence[Run], folders: Sequence[Path]) -> dict[Path, str]:
    """Names each run by its path from the folder that was given. With several, that folder's last name comes first."""
    names = {}
    for run in runs:
        folder = next(folder for folder in folders if run.path.is_relative_to(folder))
        parts = run.path.relative_to(folder).parts
        own_name = [os.path.basename(os.path.abspath(folder))] if len(folders) > 1 or not parts else []
        names[run.path] = "/".join([*own_name, *parts])
    return names


def _setting(value: object) -> Cell:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return Cell(str(value), float(value) if is_number else None)  # type: ignore[arg-type]


def _figure(name: str, value: float | None) -> Cell:
    return Cell(compare.format_number(value, compare.digits_of(name)), value)


def _pooled(group: Group, name: str) -> Cell:
    mean = _figure(name, group.mean(name))
    deviation = group.deviation(name)
    return mean if deviation is None else mean._replace(text=f"{mean.text} ± {_figure(name, deviation).text}")


def _table_of_settings(ranking: Ranking, keys: list[str]) -> Table:
    groups = [group for group in by_setting(ranking.runs, ranking.measure) if group.seeds]
    of_settings = setting_keys([run for group in groups for run in group.seeds])
    keys = [key for key in keys if key in of_settings]
    valid, test = compare.held_out_names(ranking.measure)
    rows = []
    for group in groups:
        difference = group.difference_from(groups[0], valid)
        verdict = "best" if group is groups[0] else compare.format_difference(difference, compare.digits_of(valid))
        rows.append(
            [
                *(_setting(group.seeds[0].settings.get(key)) for key in keys),
                _setting(len(group.seeds)),
                _pooled(group, valid),
                Cell(verdict, difference.value if difference else 0.0),
                _pooled(group, test),
                *(_figure(name, group.mean(name)) for name in ("words_per_sec", "parameters")),
            ]
        )
    return Table([*keys, "seeds", valid, f"{valid}_diff", test, "words_per_sec", "parameters"], rows)


def _table_of_runs(ranking: Ranking, names: dict[Path, str]) -> Table:
    figures = [*compare.held_out_names(ranking.measure), "steps", "seconds"]
    added = compare.added_columns(ranking.runs)
    rows = [
        [
            Cell(names[run.path]),
            Cell(run.status),
            *(_figure(name, run.figure(name)) for name in figures),
            *(Cell(compare.added_value(run, name), run.figure(name)) for name in added),
            Cell("\n".join(commands_of(run, names[run.path]))),
        ]
        for run in ranking.runs
    ]
    return Table(["run", "status", *figures, *added, "command"], rows)


def _as_data(chart: Chart) -> dict[str, Any]:
    """Returns the chart as plain data. Plotly reads tags in a label, so the labels are escaped for it."""
    lines = [
        {"label": html.escape(line.label, quote=False), "failed": line.has_failed}
        | {name: np.round(values, 6).tolist() for name, values in line.band._asdict().items()}
        for line in chart.lines
    ]
    return {"lines": lines, "x_label": chart.x_label, "y_label": chart.y_label, "y_range": chart.y_range()}
