"""Logs a run to Weights & Biases, for `logger=wandb`."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from pytorch_lightning.loggers import WandbLogger

from lm.runs.figures import tagged_figures
from lm.runs.settings import Settings
from lm.system import atomic
from lm.system.errors import UserError


class RunWandbLogger(WandbLogger):
    """Logs to Weights & Biases. A resumed run goes on under its first id, which is kept in wandb/run_id.txt."""

    _still_uploading: ClassVar[set[str]] = set()  # the ids of earlier runs in this process that were left to finish

    def __init__(self, save_dir: str, project: str | None = None, **arguments: Any) -> None:
        try:
            import wandb
        except ImportError as error:
            raise UserError("logger=wandb needs the `wandb` extra; run `pip install wandb`") from error
        if wandb.run is not None:
            raise UserError("a wandb run is in progress, and this one would be mixed into it; call wandb.finish()")
        self._position: dict[str, float] = {}
        self._id_file = Path(save_dir) / "wandb" / "run_id.txt"
        defaults: dict[str, Any] = {"name": Path(save_dir).name, "id": self._saved_id()}
        if self._still_uploading:
            defaults["reinit"] = "create_new"
        project = project or os.environ.get("WANDB_PROJECT", "wordlm")
        super().__init__(save_dir=save_dir, project=project, **defaults | arguments)
        atomic.write_text(self._id_file, self.experiment.id)

    def _saved_id(self) -> str | None:
        if not self._id_file.exists():
            return None
        saved = self._id_file.read_text(encoding="utf-8").strip()
        if not re.fullmatch(r"[\w.-]+", saved):
            raise UserError(f"{self._id_file} is damaged; delete it to log to a new wandb run")
        return saved

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        """Logs the metrics with the latest `progress/` values, since a chart's axis must be in its values' row."""
        self._position |= {tag: value for tag, value in metrics.items() if tag.startswith("progress/")}
        super().log_metrics({**self._position, **metrics}, step)

    def log_results(self, settings: Settings, results: Mapping[str, Any]) -> None:
        self.experiment.summary["status"] = results["status"]
        if results["status"] != "running":
            super().log_metrics(tagged_figures(results), results["steps"])

    def close(self, succeeded: bool) -> None:
        """Finishes the wandb run. Lightning leaves it open, and the next run in this process would join it."""
        import wandb

        run = self.experiment
        self._still_uploading.add(run.id)
        wandb.run = None  # now, since the next run does not wait for a slow upload
        run.finish(exit_code=0 if succeeded else 1)
        self._still_uploading.discard(run.id)
