"""Writes the report: one file that needs no network, with the settings, the curves and the runs of each text."""

import html
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
from markupsafe import Markup
from plotly.offline import get_plotlyjs

from lm.runs import study_record
from lm.runs.reading import Run
from lm.system import package
from lm.system.outputs import MARKUP, Kind, Output
from lm.tracking import compare
from lm.tracking.curves import Chart, chart_of
from lm.tracking.groups import by_setting, setting_keys
from lm.tracking.ranking import Ranking, rankings
from lm.tracking.report.anonymous import override_without_paths, without_paths
from lm.tracking.report.commands import commands_of
from lm.tracking.study import StudyView

REPORT = Kind("a report by wordlm compare", MARKUP)


class Cell(NamedTuple):
    text: str
    order: float | None = None  # what a column of figures is sorted by


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]


def write_report(runs: Sequence[Run], folders: Sequence[Path], output: Output, x: str) -> None:
    """Writes the report of the runs that were found under `folders`."""
    names = _names_of(runs, folders)
    commands = {run.path: commands_of(run) for run in runs}
    studies = [_study(folder, record, runs) for folder in folders if (record := study_record.read(folder))]
    runs = without_paths(runs)
    keys = setting_keys(runs)
    of_each_text = rankings(runs)
    sections = []
    for number, ranking in enumerate(of_each_text, start=1):
        unfinished = [run for run in ranking.runs if run.status != "finished"]
        section = {
            "caption": compare.caption_of(ranking, number, len(of_each_text)),
            "seeds_caption": compare.seeds_caption(ranking.runs),
            "left_out": [f"{names[run.path]} ({run.status})" for run in unfinished],
            "settings": _table_of_settings(ranking, keys),
            "chart": _as_data(chart_of(ranking, x)),
            "runs": _table_of_runs(ranking, names, commands),
        }
        sections.append(section)
    environment = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).parent), autoescape=True)
    page = environment.get_template("page.html").render(
        sections=sections,
        title=f"{len(runs)} {'run' if len(runs) == 1 else 'runs'} of wordlm",
        version=package.VERSION,
        studies=studies,
        plotly=Markup(get_plotlyjs()),
    )
    output.write(page.encode(errors="replace"))


def _study(folder: Path, record: study_record.StudyRecord, runs: Sequence[Run]) -> dict[str, Any]:
    named = [replace(each, overrides=list(map(override_without_paths, each.overrides))) for each in record.contestants]
    view = StudyView(folder, replace(record, contestants=named), runs)
    tables = [
        (each.caption, Table(each.header, [list(map(Cell, row)) for row in each.rows])) for each in view.tables("±")
    ]
    return {"tables": tables, "notes": view.notes(), "chart": _as_data(view.chart())}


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


def _table_of_settings(ranking: Ranking, keys: list[str]) -> Table:
    groups = [group for group in by_setting(ranking.runs, ranking.figure) if group.seeds]
    valid, *others = ranking.pooled
    rows = []
    for group in groups:
        difference = group.difference_from(compare.reference_of(groups), valid)
        standing = compare.format_standing(group, groups, valid, ranked_by=valid)
        rows.append(
            [
                _setting(len(group.seeds)),
                Cell(compare.format_mean(group, valid, "±"), group.mean(valid)),
                Cell(standing, difference.value if difference else 0.0),
                *(Cell(compare.format_mean(group, name, "±"), group.mean(name)) for name in others),
                *(_figure(name, group.mean(name)) for name in ("words_per_sec", "parameters")),
                *(_setting(group.setting(key)) for key in keys),
            ]
        )
    heading = ranking.heading(valid)
    return Table(["seeds", heading, f"{heading}_diff", *others, "words_per_sec", "parameters", *keys], rows)


def _table_of_runs(ranking: Ranking, names: dict[Path, str], commands: dict[Path, list[str]]) -> Table:
    figures = [*ranking.pooled, "steps", "seconds"]
    added = compare.added_columns(ranking.runs)
    rows = [
        [
            Cell(names[run.path]),
            Cell(run.status),
            *(_figure(name, run.figure(name)) for name in figures),
            *(Cell(compare.added_value(run, name), run.figure(name)) for name in added),
            Cell("\n".join(commands[run.path])),
        ]
        for run in ranking.runs
    ]
    return Table(["run", "status", *map(ranking.heading, figures), *added, "command"], rows)


def _as_data(chart: Chart) -> dict[str, Any]:
    """Returns the chart as plain data. Plotly reads tags in a label, so the labels are escaped for it."""
    lines = [
        {"label": html.escape(line.label, quote=False), "failed": line.has_failed}
        | {
            name: (values if name == "x" else np.round(values, 6)).tolist()
            for name, values in line.band._asdict().items()
        }
        for line in chart.lines
    ]
    labels = {"x_label": html.escape(chart.x_label), "y_label": html.escape(chart.y_label)}
    return {"lines": lines, **labels, "y_range": chart.y_range(), "is_logarithmic": chart.is_logarithmic}
