"""`python -m lm compare`: runs side by side, best first."""

import csv
import json
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm.runs import tables
from lm.runs.finding import Run, find_runs, named_folder
from lm.runs.groups import CONFIDENCE, Difference, Group, by_setting, differing_keys, headline_keys, setting_keys
from lm.system.errors import UserError

_FIGURES = ("valid_ppl", "test_ppl", "words_per_sec", "seconds", "steps")
_OVER_SEEDS = ("valid_ppl", "test_ppl")
_SEEDS_CAPTION = (
    f"Mean and standard deviation over seeds, and the difference from the best with its {CONFIDENCE:.0%} interval"
)


class _Style(NamedTuple):
    table: Callable[[Sequence[str], Sequence[Sequence[object]]], str]
    caption: str  # how a caption stands before its table
    plus_minus: str


_STYLES = {
    "text": _Style(tables.format_table, "{}\n", "+-"),
    "markdown": _Style(tables.markdown_table, "{}:\n\n", "±"),
    "latex": _Style(tables.latex_table, "% {}\n", "±"),
}


def rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One for each run, with the figures of the finished runs that differ from it only in seed."""
    keys = differing_keys(runs)
    groups = by_setting(runs)
    over_seeds: dict[Path, dict[str, float | None]] = {}
    for group in groups:
        over_seeds |= dict.fromkeys((run.path for run in group.runs), _figures_of(group, groups[0]))
    return [
        {
            "run": str(run.path),
            "status": run.status,
            **{name: run.figure(name) for name in _FIGURES},
            **over_seeds[run.path],
            "error": run.results.get("error"),
            "settings": {key: run.settings.get(key) for key in keys},
        }
        for run in runs
    ]


def _figures_of(group: Group, best: Group) -> dict[str, float | None]:
    figures: dict[str, float | None] = {"seeds": len(group.seeds)}
    for name in _OVER_SEEDS:
        figures[f"{name}_mean"] = group.mean(name)
        figures[f"{name}_std"] = group.deviation(name)
    for name in _OVER_SEEDS:
        difference = group.difference_from(best, name) or (None, None, None)
        figures |= zip((f"{name}_diff", f"{name}_diff_low", f"{name}_diff_high"), difference, strict=True)
    return figures


def _number(value: float | None, digits: int = 2, sign: str = "") -> str:
    if value is None:
        return "-"
    if abs(value) < 1e9:
        return f"{value:{sign},.{digits}f}"
    return f"{value:{sign}.2e}"


def _difference(difference: Difference | None) -> str:
    if difference is None:
        return "-"
    value, low, high = (_number(part, sign="+") for part in difference)
    if difference.low is None or difference.high is None:
        return f"{value} (too few seeds)"
    verdict = ", within noise" if difference.low <= 0 <= difference.high else ""
    return f"{value} ({low} to {high}{verdict})"


def table(runs: Sequence[Run], style: str = "text") -> str:
    """The runs, and then their settings if any has several seeds."""
    keys = headline_keys(runs)
    parts = [_table_of_runs(runs, keys, _STYLES[style])]
    groups = [group for group in by_setting(runs) if group.seeds]
    if any(len(group.seeds) > 1 for group in groups):
        of_settings = setting_keys(runs)
        parts.append(_table_of_settings(groups, [key for key in keys if key in of_settings], _STYLES[style]))
    return "\n\n".join(parts)


def _table_of_runs(runs: Sequence[Run], keys: list[str], style: _Style) -> str:
    root = os.path.commonpath([run.path.absolute().parent for run in runs])
    body = []
    for run in runs:
        figures = [_number(run.figure(name), 2 if name in _OVER_SEEDS else 0) for name in _FIGURES]
        body.append([os.path.relpath(run.path, root), run.status, *figures, *map(run.settings.get, keys)])
    return style.table(["run", "status", *_FIGURES, *keys], body)


def _table_of_settings(groups: list[Group], keys: list[str], style: _Style) -> str:
    best = groups[0]
    body = []
    for group in groups:
        spreads = []
        differences = []
        for name in _OVER_SEEDS:
            spreads.append(f"{_number(group.mean(name))} {style.plus_minus} {_number(group.deviation(name))}")
            differences.append("best" if group is best else _difference(group.difference_from(best, name)))
        body.append([len(group.seeds), *spreads, *map(group.seeds[0].settings.get, keys), *differences])
    header = ["seeds", *_OVER_SEEDS, *keys, *(f"{name}_diff" for name in _OVER_SEEDS)]
    return style.caption.format(_SEEDS_CAPTION) + style.table(header, body)


def _write_csv(data: list[dict[str, Any]]) -> None:
    flat = [{key: value for key, value in row.items() if key != "settings"} | row["settings"] for row in data]
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(map(tables.spreadsheet_text, flat[0]))
    for row in flat:
        writer.writerow(map(tables.spreadsheet_text, row.values()))


def compare(args: Namespace) -> None:
    style = getattr(args, "style", "text")  # the first release's callers have neither this nor `x`
    x = getattr(args, "x", None)
    if style != "text" and (args.json or args.csv):
        raise UserError(f"--{style} cannot be combined with --json or --csv; choose one")
    if x and not args.plot:
        raise UserError("--x is the axis of a plot; add --plot FILE")
    runs = find_runs(map(named_folder, args.folders))
    if args.plot:
        from lm.runs import curves

        curves.plot(runs, args.plot, x or "seconds")
    if args.json:
        print(json.dumps(rows(runs), indent=2, default=str))
    elif args.csv:
        _write_csv(rows(runs))
    else:
        print(table(runs, style))
