"""Compares runs side by side, best first: as rows of figures, and as tables to read."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm.runs.finding import Run
from lm.runs.results import own_figures
from lm.text import printing
from lm.tracking.groups import CONFIDENCE, Difference, Group, by_setting, differing_keys, headline_keys, setting_keys
from lm.tracking.ranking import Ranking, rankings

_FIGURES = ("valid_ppl", "test_ppl", "words_per_sec", "seconds", "steps", "parameters")
_BY_CHARACTER = ("valid_bits_per_character", "test_bits_per_character")
_NAMES_OF_A_ROW = ("run", "seeds", "text", "ranked_by")
SEEDS_CAPTION = (
    f"Mean and standard deviation over seeds, and the difference from the best with its {CONFIDENCE:.0%} interval"
)


class _Style(NamedTuple):
    table: Callable[[Sequence[str], Sequence[Sequence[object]]], str]
    caption: str  # how a caption stands before its table
    plus_minus: str


_STYLES = {
    "text": _Style(printing.format_table, "{}\n", "+-"),
    "markdown": _Style(printing.markdown_table, "{}:\n\n", "±"),
    "latex": _Style(printing.latex_table, "% {}\n", "±"),
}


def held_out_names(measure: str) -> tuple[str, str]:
    return f"valid_{measure}", f"test_{measure}"


def added_columns(runs: Sequence[Run]) -> list[str]:
    """Returns the results that only some runs have: bits per character, and those of the user's own callbacks."""
    by_character = [name for name in _BY_CHARACTER if any(run.figure(name) is not None for run in runs)]
    return [*by_character, *dict.fromkeys(name for run in runs for name in own_figures(run.results))]


def added_value(run: Run, name: str) -> str:
    value = run.results.get(name)
    if value is None:
        return "-"
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """Returns a row for each run, which includes statistics over the finished runs that differ from it only in seed."""
    keys = differing_keys(runs)
    added = added_columns(runs)
    standing: dict[Path, dict[str, Any]] = {}
    for number, ranking in enumerate(rankings(runs), start=1):
        groups = by_setting(ranking.runs, ranking.measure)
        for group in groups:
            figures = _figures_of(group, groups[0], ranking.measure)
            place = {"text": number, "ranked_by": f"valid_{ranking.measure}"}
            standing |= dict.fromkeys((run.path for run in group.runs), figures | place)
    return [
        {
            "run": str(run.path),
            "status": run.status,
            **{name: run.figure(name) for name in _FIGURES},
            **standing[run.path],
            **{name: run.figure(name) for name in (*held_out_names("bits_per_byte"), "test_known_ppl")},
            **{name: run.results.get(name) for name in added if name not in _NAMES_OF_A_ROW},
            "error": run.results.get("error"),
            "settings": {key: run.settings.get(key) for key in keys},
        }
        for run in runs
    ]


def _figures_of(group: Group, best: Group, ranked_by: str) -> dict[str, Any]:
    """Returns a group's means and deviations over seeds, and its differences from the best group.

    Differences in perplexity are given only if the runs are ranked by it, since across vocabularies they mean nothing.
    """
    figures: dict[str, Any] = {"seeds": len(group.seeds)}
    for measure in ("ppl", "bits_per_byte"):
        for name in held_out_names(measure):
            figures[f"{name}_mean"] = group.mean(name)
            figures[f"{name}_std"] = group.deviation(name)
        for name in held_out_names(measure):
            difference = group.difference_from(best, name) if measure in (ranked_by, "bits_per_byte") else None
            names = (f"{name}_diff", f"{name}_diff_low", f"{name}_diff_high")
            figures |= zip(names, difference or (None, None, None), strict=True)
    return figures


def digits_of(name: str) -> int:
    if name.endswith("bits_per_byte"):
        return 4
    return 2 if name.endswith("ppl") else 0


def format_number(value: float | None, digits: int = 2, sign: str = "") -> str:
    if value is None:
        return "-"
    if abs(value) < 1e9:
        return f"{value:{sign},.{digits}f}"
    return f"{value:{sign}.2e}"


def format_difference(difference: Difference | None, digits: int) -> str:
    if difference is None:
        return "-"
    value, low, high = (format_number(part, digits, sign="+") for part in difference)
    if difference.low is None or difference.high is None:
        return f"{value} (too few seeds)"
    verdict = ", within noise" if difference.low <= 0 <= difference.high else ""
    return f"{value} ({low} to {high}{verdict})"


def table(runs: Sequence[Run], style: str = "text") -> str:
    """Formats a table of runs for each text, followed by a table of their settings if any has several seeds."""
    keys = headline_keys(runs)
    root = os.path.commonpath([run.path.absolute().parent for run in runs])
    of_each_text = rankings(runs)
    parts = []
    for number, ranking in enumerate(of_each_text, start=1):
        caption = caption_of(ranking, number, len(of_each_text))
        heading = _STYLES[style].caption.format(caption) if caption else ""
        parts.append(heading + _table_of_runs(ranking, keys, root, _STYLES[style]))
        groups = [group for group in by_setting(ranking.runs, ranking.measure) if group.seeds]
        if any(len(group.seeds) > 1 for group in groups):
            of_settings = setting_keys(ranking.runs)
            shown = [key for key in keys if key in of_settings]
            parts.append(_table_of_settings(groups, shown, ranking.measure, _STYLES[style]))
    return "\n\n".join(parts)


def caption_of(ranking: Ranking, number: int, count: int) -> str:
    remarks = []
    if count > 1:
        remarks.append(f"Text {number} of {count}, ranked apart from the others")
    if ranking.measure == "bits_per_byte":
        remarks.append("Ranked by bits per byte, since perplexities of different vocabularies do not compare")
    return ". ".join(remarks)


def _table_of_runs(ranking: Ranking, keys: list[str], root: str, style: _Style) -> str:
    names = list(dict.fromkeys([*held_out_names(ranking.measure), *_FIGURES]))
    added = added_columns(ranking.runs)
    body = []
    for run in ranking.runs:
        figures = [format_number(run.figure(name), digits_of(name)) for name in names]
        figures += [added_value(run, name) for name in added]
        body.append([os.path.relpath(run.path, root), run.status, *figures, *map(run.settings.get, keys)])
    return style.table(["run", "status", *names, *added, *keys], body)


def _table_of_settings(groups: list[Group], keys: list[str], measure: str, style: _Style) -> str:
    best = groups[0]
    names = held_out_names(measure)
    body = []
    for group in groups:
        spreads = []
        differences = []
        for name in names:
            digits = digits_of(name)
            mean = format_number(group.mean(name), digits)
            spreads.append(f"{mean} {style.plus_minus} {format_number(group.deviation(name), digits)}")
            differences.append(
                "best" if group is best else format_difference(group.difference_from(best, name), digits)
            )
        body.append([len(group.seeds), *spreads, *map(group.seeds[0].settings.get, keys), *differences])
    header = ["seeds", *names, *keys, *(f"{name}_diff" for name in names)]
    return style.caption.format(SEEDS_CAPTION) + style.table(header, body)
