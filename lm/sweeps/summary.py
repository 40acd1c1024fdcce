"""Prints a sweep's table when it ends, and writes a study's table and report."""

import sys
from pathlib import Path
from typing import Any

from hydra.core.utils import JobReturn, JobStatus
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lm.runs import study_record
from lm.runs.reading import Run, read_run
from lm.system.errors import one_line_errors
from lm.system.outputs import PERCENT_COMMENT, Kind, Output
from lm.tracking.compare import table
from lm.tracking.ranking import find_runs, rankings
from lm.tracking.study import StudyView

_TABLE = Kind("a study's table", PERCENT_COMMENT)


class SweepSummary(Callback):
    """Prints a sweep's trials at its end, best first. The exit status is 1 if none finished.

    `original` is the sweep that this one repeats.
    """

    def __init__(self, original: str | None) -> None:
        self._original = original

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        """Stops a repeated sweep as soon as a trial has read different text from the original trial."""
        if self._original is None or job_return.status != JobStatus.COMPLETED:
            return
        run: Run = job_return.return_value
        original = Path(self._original) / run.path.name
        if (original / "results.json").is_file():
            then, now = (each.results.get("data_hashes") for each in (read_run(original), run))
            if then and now and then != now:
                sys.exit(f"error: the text has changed since {self._original}; restore it, or add allow_changes=true")

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if not any(folder.glob("*/results.json")):
            return
        runs = find_runs([folder])
        finished = [run for run in runs if run.status == "finished"]
        study = study_record.read(folder)
        view = None if study is None else StudyView(folder, study, runs)
        print(table(runs) if view is None else view.as_text("text"))
        if sys.exception() is not None:
            return
        if not finished:
            sys.exit(1)
        if view is not None:
            _write_study(folder, view, runs)
        elif "sampler" in config.hydra.sweeper and len(rankings(finished)) > 1:
            sys.exit("error: the trials validated on different texts, so the search has no best; search on one")


def _write_study(folder: Path, view: StudyView, runs: list[Run]) -> None:
    from lm.tracking.report.page import REPORT, write_report

    with one_line_errors():  # Hydra would turn an exception into a warning
        Output(folder / "table.tex", _TABLE, force=False).write(f"{view.as_text('latex')}\n".encode(errors="replace"))
        write_report(runs, [folder], Output(folder / "report.html", REPORT, force=False), "tokens")
    print(f"The table is in {folder / 'table.tex'}, and the report in {folder / 'report.html'}", file=sys.stderr)
