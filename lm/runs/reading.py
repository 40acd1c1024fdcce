"""Reads a run for a table, a plot or the board, without writing anything."""

import math
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.runs.figures import shown_status
from lm.runs.finding import is_being_written
from lm.runs.monitor import Monitor
from lm.runs.results import read_results
from lm.runs.study_record import TUNING
from lm.system.errors import UserError


@dataclass
class Run:
    path: Path
    status: str  # that of results.json, or `diverged`, or `unreadable`
    results: dict[str, Any]
    is_baseline: bool = False  # A comparison measures differences against this run's group.

    @property
    def settings(self) -> dict[str, Any]:
        """The settings by dotted key, as `lm.runs.experiment` has recorded them."""
        settings: dict[str, Any] = self.results.get("settings", {})
        return settings

    @property
    def monitor(self) -> Monitor:
        return Monitor.of(self.settings)

    @property
    def is_tuning(self) -> bool:
        """Whether the run is one of the trials with which a study has chosen its settings."""
        return str(self.results.get("origin")).startswith(TUNING)

    @property
    def has_failed(self) -> bool:
        return self.status in ("failed", "diverged")

    def figure(self, name: str) -> float | None:
        value = self.results.get(name)
        return value if isinstance(value, int | float) and not math.isnan(value) else None

    def measured(self, name: str) -> str | None:
        """Returns a hash of how a held-out figure is measured. Two figures compare only if their hashes are equal."""
        digest: str | None = self.results.get("measured", {}).get(name)
        return digest


def read_run(path: Path) -> Run:
    is_live = is_being_written(path)  # asked first, or a run that ends meanwhile would look killed
    try:
        results = read_results(path)
    except (UserError, OSError) as error:
        print(f"warning: cannot read {path}: {str(error).splitlines()[0]}", file=sys.stderr)
        return Run(path, "unreadable", {})
    was_killed = results["status"] == "running" and not is_live  # a killed run cannot update its status
    return Run(path, "interrupted" if was_killed else shown_status(results), results)
