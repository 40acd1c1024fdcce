"""Compares runs side by side, best first: as rows of figures, and as tables to read."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from lm.runs.figures import further_figures, part_read
from lm.runs.monitor import MONITORED
from lm.runs.reading import Run
from lm.runs.results import own_figures
from lm.text import printing
from lm.tracking.columns import differing_keys, shown_keys
from lm.tracking.groups import CONFIDENCE, Difference, Group, by_setting, setting_keys
from lm.tracking.ranking import Ranking, rankings

_FIGURES = ("valid_ppl", "test_ppl", "words_per_sec", "seconds", "steps", "parameters")
_BY_BYTE = ("valid_bits_per_byte", "test_bits_per_byte")
_BY_CHARACTER = ("valid_bits_per_character", "test_bits_per_character")
_NAMES_OF_A_ROW = ("run", "seeds", "text", "ranked_by")
INTERVAL = f"{CONFIDENCE:.0%} interval"


class _Style(NamedTuple):
    table: Callable[[Sequence[str], Sequence[Sequence[object]]], str]
    caption: str  # how a caption stands before its table
    plus_minus: str
    text: Callable[[object], str]  # escapes the user's text for a caption or a note
    note: str


STYLES = {
    "text": _Style(printing.format_table, "{}\n", "+-", printing.printable, "{}"),
    "markdown": _Style(printing.markdown_table, "{}:\n\n", "±", printing.markdown_text, "- {}"),
    "latex": _Style(printing.latex_table, "% {}\n", "±", printing.printable, "% {}"),
}


def reference_of(groups: Sequence[Group]) -> Group:
    """Returns the group that differences are taken from: the baseline's, or else the first."""
    return next((group for group in groups if group.is_baseline), groups[0])


def seeds_caption(runs: Sequence[Run]) -> str:
    reference = "the baseline" if any(run.is_baseline for run in runs) else "the best"
    return f"Mean and standard deviation over seeds, and the difference from {reference} with its {INTERVAL}"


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
    further = list(dict.fromkeys(name for run in runs for name in further_figures(run.results)))
    pooled = ["valid_ppl", "test_ppl", *_BY_BYTE, MONITORED, *further]
    standing: dict[Path, dict[str, Any]] = {}
    for number, ranking in enumerate(rankings(runs), start=1):
        groups = by_setting(ranking.runs, ranking.figure)
        for group in groups:
            figures = _figures_of(group, reference_of(groups), pooled)
            place = {"text": number, "ranked_by": ranking.figure}
            standing |= dict.fromkeys((run.path for run in group.runs), figures | place)
    return [
        {
            "run": str(run.path),
            "status": run.status,
            "experiment": run.results.get("experiment"),
            **{name: run.figure(name) for name in _FIGURES},
            **standing[run.path],
            **{name: run.figure(name) for name in (*_BY_BYTE, "test_known_ppl", MONITORED, *further)},
            **{name: run.results.get(name) for name in added if name not in _NAMES_OF_A_ROW},
            "error": run.results.get("error"),
            "settings": {key: run.settings.get(key) for key in keys},
        }
        for run in runs
    ]


def _figures_of(group: Group, reference: Group, pooled: Sequence[str]) -> dict[str, Any]:
    """Returns a group's means and deviations over seeds, and its differences from the reference."""
    figures: dict[str, Any] = {"seeds": len(group.seeds)}
    for name in pooled:
        figures[f"{name}_mean"] = group.mean(name)
        figures[f"{name}_std"] = group.deviation(name)
        difference = group.difference_from(reference, name)
        names = (f"{name}_diff", f"{name}_diff_low", f"{name}_diff_high")
        figures |= zip(names, difference or (None, None, None), strict=True)
    return figures


def digits_of(name: str) -> int:
    if name.endswith(("bits_per_byte", "accuracy", MONITORED)):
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


def format_mean(group: Group, name: str, plus_minus: str) -> str:
    """Formats a group's mean and deviation, and says if only some of its seeds have that figure."""
    digits = digits_of(name)
    text = format_number(group.mean(name), digits)
    if (deviation := group.deviation(name)) is not None:
        text += f" {plus_minus} {format_number(deviation, digits)}"
    count = len(group.figures(name))
    return f"{text} ({count} of {len(group.seeds)} seeds)" if 0 < count < len(group.seeds) else text


def format_standing(group: Group, groups: Sequence[Group], name: str, ranked_by: str) -> str:
    """Formats a group's difference from the reference group. A difference that rounds to zero is a tie."""
    best = reference_of(groups)

    def ties(other: Group, figure: str) -> bool:
        difference = other.difference_from(best, figure)
        return difference is not None and round(difference.value, digits_of(figure)) == 0

    if group is not best:
        return "tie" if ties(group, name) else format_difference(group.difference_from(best, name), digits_of(name))
    if best.is_baseline:
        return "baseline"
    if len(groups) == 1 or best.mean(name) is None:
        return "-"
    return "tie" if any(ties(other, ranked_by) for other in groups) else "best"


def table(runs: Sequence[Run], style: str = "text") -> str:
    """Formats a table of runs for each text, followed by a table of their settings if any has several seeds."""
    keys = shown_keys(runs)
    root = os.path.commonpath([run.path.absolute().parent for run in runs])
    of_each_text = rankings(runs)
    parts = []
    for number, ranking in enumerate(of_each_text, start=1):
        caption = caption_of(ranking, number, len(of_each_text))
        heading = STYLES[style].caption.format(caption) if caption else ""
        parts.append(heading + _table_of_runs(ranking, keys, root, STYLES[style]))
        groups = [group for group in by_setting(ranking.runs, ranking.figure) if group.seeds]
        if any(len(group.seeds) > 1 or group.is_baseline for group in groups):
            parts.append(_table_of_settings(groups, setting_keys(runs), ranking, STYLES[style]))
    return "\n\n".join(parts)


def caption_of(ranking: Ranking, number: int, count: int) -> str:
    remarks = []
    if count > 1:
        remarks.append(f"Text {number} of {count}, ranked apart from the others")
    if (part := part_read(ranking.runs[0].results, "valid")) is not None:
        remarks.append(f"Validated on {part}")
    if ranking.figure == "valid_bits_per_byte":
        remarks.append("Ranked by bits per byte, since perplexities of different vocabularies do not compare")
    if ranking.figure == MONITORED:
        monitor = ranking.runs[0].monitor
        remarks.append(f"Ranked by the {'lowest' if monitor.mode == 'min' else 'highest'} {monitor.tag}")
    if ranking.runs and ranking.runs[0].results.get("answers"):
        remarks.append("Only the answer tokens are scored")
    elif ranking.runs and ranking.runs[0].settings.get("data.context") == "line":
        remarks.append("Each line is read alone")
    return ". ".join(remarks)


def _table_of_runs(ranking: Ranking, keys: list[str], root: str, style: _Style) -> str:
    names = list(dict.fromkeys([*ranking.pooled, *_FIGURES]))
    added = added_columns(ranking.runs)
    body = []
    for run in ranking.runs:
        figures = [format_number(run.figure(name), digits_of(name)) for name in names]
        figures += [added_value(run, name) for name in added]
        body.append([os.path.relpath(run.path, root), run.status, *figures, *map(run.settings.get, keys)])
    return style.table(["run", "status", *map(ranking.heading, names), *added, *keys], body)


def _table_of_settings(groups: list[Group], keys: list[str], ranking: Ranking, style: _Style) -> str:
    names = ranking.pooled
    body = []
    for group in groups:
        means = [format_mean(group, name, style.plus_minus) for name in names]
        standings = [format_standing(group, groups, name, ranked_by=names[0]) for name in names[:2]]
        body.append([len(group.seeds), *means, *map(group.setting, keys), *standings])
    header = ["seeds", *map(ranking.heading, names), *keys, *(f"{ranking.heading(name)}_diff" for name in names[:2])]
    return style.caption.format(seeds_caption(ranking.runs)) + style.table(header, body)
