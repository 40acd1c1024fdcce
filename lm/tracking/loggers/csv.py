"""Logs a run's metrics to a CSV file, for `logger=csv`."""

import csv
import io
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.loggers.csv_logs import ExperimentWriter

from lm.runs.figures import FIGURE_TAG_START
from lm.system import atomic

_DEFAULTS: dict[str, Any] = {"name": "", "version": "csv", "flush_logs_every_n_steps": 1}


class RunCSVLogger(CSVLogger):
    def __init__(self, save_dir: str, resumed_step: int = 0, **arguments: Any) -> None:
        super().__init__(save_dir, **_DEFAULTS | arguments)
        self._experiment = _KeepingWriter(self.log_dir, resumed_step)

    def log_metrics(self, metrics: dict[str, Any], step: int | None = None) -> None:
        try:
            super().log_metrics(metrics, step)
        except OSError:
            self.experiment.metrics.pop()  # otherwise the next try would write the row twice
            raise


class _KeepingWriter(ExperimentWriter):
    """Keeps an existing file's rows up to the step that the run resumes from. Lightning's writer would delete them."""

    def __init__(self, log_dir: str, resumed_step: int) -> None:
        super().__init__(log_dir)
        self._path = Path(self.metrics_file_path)
        if self._path.exists():
            rows = [row for row in self._read() if _still_holds(row, resumed_step)]
            self.metrics_keys = sorted({"step"}.union(*rows))
            self._write(rows)

    def save(self) -> None:
        if not self._path.exists():  # it may have been deleted, and the header with it
            self._path.parent.mkdir(exist_ok=True)
            self.metrics_keys = []
        super().save()

    def _check_log_dir_exists(self) -> None:
        pass

    def _rewrite_with_new_header(self, fieldnames: list[str]) -> None:
        self._write(self._read())

    def _read(self) -> list[dict[str, str]]:
        text = self._path.read_text(encoding="utf-8-sig")
        whole_lines = text[: text.rfind("\n") + 1]  # a killed process may have left half a row
        return list(csv.DictReader(io.StringIO(whole_lines)))

    def _write(self, rows: list[dict[str, str]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, self.metrics_keys)
        writer.writeheader()
        writer.writerows(rows)
        atomic.write_text(self._path, text.getvalue())


def _still_holds(row: dict[str, str], resumed_step: int) -> bool:
    is_whole = None not in row and None not in row.values()
    has_final_figures = any(value for tag, value in row.items() if tag and tag.startswith(FIGURE_TAG_START))
    return is_whole and not has_final_figures and int(row["step"]) <= resumed_step
