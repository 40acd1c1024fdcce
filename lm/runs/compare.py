"""`python -m lm compare`: runs side by side, best validation perplexity first."""

import csv
import json
import math
import os
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.runs.results import LOCK, read_results
from lm.runs.settings import for_tables, saved_settings
from lm.runs.tables import format_table, plotting
from lm.system.errors import UserError

_FIGURES = ("valid_ppl", "test_ppl", "words_per_sec", "seconds", "steps")
# They change what is shown or stored, not what is learnt.
_IGNORED = ("trainer.enable_progress_bar", "trainer.log_every_n_steps", "trainer.logger", "checkpoint_minutes")


@dataclass
class Run:
    path: Path
    status: str
    results: dict[str, Any]
    settings: dict[str, Any]  # by dotted key

    def figure(self, name: str) -> float | None:
        value = self.results.get(name)
        return value if isinstance(value, int | float) and not math.isnan(value) else None


def _is_being_written(path: Path) -> bool:
    try:
        with FileLock(path / LOCK, timeout=0):
            return False
    except (Timeout, OSError):
        return True


def _read(path: Path) -> Run:
    try:
        results = read_results(path)
        settings = for_tables(saved_settings(path))
    except (UserError, OSError) as error:
        print(f"warning: cannot read {path}: {str(error).splitlines()[0]}", file=sys.stderr)
        return Run(path, "unreadable", {}, {})
    # A killed run had no chance to say so.
    killed = results["status"] == "running" and not _is_being_written(path)
    kept = {key: value for key, value in settings.items() if _affects_learning(key)}
    return Run(path, "interrupted" if killed else results["status"], results, kept)


def _affects_learning(key: str) -> bool:
    if key.startswith("callbacks"):
        return "patience" in key
    return key not in _IGNORED and not key.startswith("logger")


def find_runs(folders: Iterable[Path]) -> list[Run]:
    """Finished runs by validation perplexity, then the others."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        found = sorted(file.parent for file in folder.rglob("results.json"))
        if not found:
            raise UserError(f"there are no runs under {folder}; give a run folder, or a folder of them such as outputs")
        paths |= {path.resolve(): path for path in found}
    runs = map(_read, paths.values())
    return sorted(runs, key=lambda run: (run.status != "finished", run.figure("valid_ppl") or math.inf))


def _differing(runs: Sequence[Run]) -> list[str]:
    runs = [run for run in runs if run.settings]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    if _count_distinct(runs, "model.cell", "model.cell_equations") == _count_distinct(runs, "model.cell"):
        keys.pop("model.cell_equations", None)  # no cell was edited between runs, so its name says all
    return [key for key in keys if _count_distinct(runs, key) > 1]


def _count_distinct(runs: Sequence[Run], *keys: str) -> int:
    return len({repr([run.settings.get(key) for key in keys]) for run in runs})


def _headline(runs: Sequence[Run]) -> list[str]:
    """The differing keys, less those that merely follow from the choice of preset."""
    keys = _differing(runs)
    within: set[str] = set()
    for preset in {run.settings.get("model.name") for run in runs}:
        within.update(_differing([run for run in runs if run.settings.get("model.name") == preset]))
    return [key for key in keys if key in within or key == "model.name" or not key.startswith("model.")]


def rows(runs: Sequence[Run]) -> list[dict[str, Any]]:
    """One for each run, with the mean and spread of the finished runs that differ from it only in seed."""
    keys = _differing(runs)
    result = []
    for run in runs:
        row = {"run": str(run.path), "status": run.status} | {name: run.figure(name) for name in _FIGURES}
        twins = [r for r in runs if r.status == "finished" and r.settings | {"seed": 0} == run.settings | {"seed": 0}]
        # A seed that was run twice counts once.
        twins = list({twin.settings.get("seed"): twin for twin in twins}.values())
        row["seeds"] = len(twins)
        for name in ("valid_ppl", "test_ppl"):
            values = [value for twin in twins if (value := twin.figure(name)) is not None]
            row[f"{name}_mean"] = statistics.fmean(values) if values else None
            row[f"{name}_std"] = statistics.stdev(values) if len(values) > 1 and max(values) < math.inf else None
        result.append(
            row | {"error": run.results.get("error"), "settings": {key: run.settings.get(key) for key in keys}}
        )
    return result


def _number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "-"
    if value < 1e9:
        return f"{value:,.{digits}f}"
    return f"{value:.2e}"


def table(runs: Sequence[Run]) -> str:
    keys = _headline(runs)
    data = rows(runs)
    root = os.path.commonpath([run.path.absolute().parent for run in runs])
    body = [
        [os.path.relpath(row["run"], root), row["status"]]
        + [_number(row[name], 2 if name.endswith("ppl") else 0) for name in _FIGURES]
        + [row["settings"][key] for key in keys]
        for row in data
    ]
    parts = [format_table(["run", "status", *_FIGURES, *keys], body)]
    if any(row["seeds"] > 1 for row in data):
        keys = [key for key in keys if key != "seed"]
        groups = {repr([row["settings"][key] for key in keys]): row for row in data if row["seeds"]}
        body = [
            [row["seeds"]]
            + [f"{_number(row[f'{name}_mean'])} +- {_number(row[f'{name}_std'])}" for name in ("valid_ppl", "test_ppl")]
            + [row["settings"][key] for key in keys]
            for row in sorted(groups.values(), key=lambda row: row["valid_ppl_mean"] or math.inf)
        ]
        parts.append(
            "Mean and standard deviation over seeds\n" + format_table(["seeds", "valid_ppl", "test_ppl", *keys], body)
        )
    return "\n\n".join(parts)


def _write_csv(data: list[dict[str, Any]]) -> None:
    flat = [{key: value for key, value in row.items() if key != "settings"} | row["settings"] for row in data]
    writer = csv.DictWriter(sys.stdout, list(flat[0]), lineterminator="\n")
    writer.writeheader()
    for row in flat:
        writer.writerow({key: _kept_as_text(value) for key, value in row.items()})


def _kept_as_text(value: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(value, str) and value.startswith(tuple("=+-@\t\r")):
        return f"'{value}"
    return value


def _plot(runs: Sequence[Run], path: Path) -> None:
    keys = _headline(runs)
    with plotting(path, (7.5, 4.5)) as axes:
        for run in runs:
            if curve := [point for point in run.results.get("curve", []) if math.isfinite(point["valid_ppl"])]:
                label = ", ".join(f"{key.rpartition('.')[2]}={run.settings.get(key)}" for key in keys) or run.path.name
                axes.plot([p["seconds"] / 60 for p in curve], [p["valid_ppl"] for p in curve], marker=".", label=label)
        axes.set(xlabel="minutes", ylabel="validation perplexity", xlim=(0, None))
        axes.grid(alpha=0.3)
        if axes.lines:
            axes.legend(fontsize="small")


def compare(args: Namespace) -> None:
    runs = find_runs(Path(folder).expanduser() for folder in args.folders)
    if args.plot:
        _plot(runs, args.plot)
    if args.json:
        print(json.dumps(rows(runs), indent=2, default=str))
    elif args.csv:
        _write_csv(rows(runs))
    else:
        print(table(runs))
