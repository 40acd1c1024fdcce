"""Logs a run to MLflow, for `logger=mlflow`."""

import os
import threading
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import MLFlowLogger

from lm.runs.figures import tagged_figures
from lm.runs.settings import Settings
from lm.system import atomic
from lm.system.errors import UserError

_LONGEST_VALUE = 250  # Lightning cuts a parameter to this
_STATUSES = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED", "pruned": "KILLED"}


class RunMLFlowLogger(MLFlowLogger):
    """Logs to MLflow. A resumed run goes on under its first id, which is kept in mlflow/run_id.txt.

    Only the methods that write contact the server. Lightning's class also contacts it for `experiment`, `name` and
    `version`, which a Trainer reads on its own thread.
    """

    def __init__(self, save_dir: str, tracking_uri: str | None = None, **arguments: Any) -> None:
        try:
            import mlflow  # noqa: F401
        except ImportError as error:
            raise UserError("logger=mlflow needs the `mlflow` extra; run `pip install mlflow`") from error
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # MLflow's retries would sleep for minutes
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")  # it would print the password too
        folder = Path(save_dir).absolute() / "mlflow"
        folder.mkdir(exist_ok=True)
        self._id_file = folder / "run_id.txt"
        defaults: dict[str, Any] = {"run_name": Path(save_dir).name}
        if self._id_file.exists():
            defaults["run_id"] = self._id_file.read_text(encoding="utf-8").strip()
        tracking_uri = tracking_uri or os.environ.get("MLFLOW_TRACKING_URI")
        if not tracking_uri:
            tracking_uri = _sqlite_uri(folder / "mlflow.db")
            defaults["artifact_location"] = (folder / "artifacts").as_uri()
        super().__init__(tracking_uri=tracking_uri, **defaults | arguments)
        self._opening = threading.Lock()
        self._is_open = False

    @property
    def experiment(self) -> Any:
        return self._mlflow_client

    @property
    def name(self) -> str:
        return self._experiment_name

    @property
    def version(self) -> str | None:
        return self._run_name

    @property
    def run_id(self) -> str | None:
        self._open_run()
        return self._run_id

    @property
    def experiment_id(self) -> str | None:
        self._open_run()
        return self._experiment_id

    def _open_run(self) -> None:
        """Makes the run on the server, or takes it up again, unless that has been done."""
        import mlflow

        with self._opening:
            if self._is_open:
                return
            callers_uri: Any = mlflow.get_tracking_uri() if mlflow.is_tracking_uri_set() else None
            try:
                client = super().experiment
            finally:
                mlflow.set_tracking_uri(callers_uri)  # Lightning has set it for the whole process
            atomic.write_text(self._id_file, str(self._run_id))
            client.update_run(self._run_id, status="RUNNING")
            self._is_open = True

    def log_hyperparams(self, params: dict[str, Any] | Namespace) -> None:
        """Logs the parameters. MLflow refuses to change one, so a value that a resumed run changed becomes a tag."""
        given = vars(params) if isinstance(params, Namespace) else params
        logged = self.experiment.get_run(self.run_id).data.params
        super().log_hyperparams({key: value for key, value in given.items() if key not in logged})
        for key in given.keys() & logged.keys():
            if str(given[key])[:_LONGEST_VALUE] != logged[key]:
                self.experiment.set_tag(self.run_id, f"resumed.{key}", given[key])

    def log_results(self, settings: Settings, results: Mapping[str, Any]) -> None:
        self._open_run()
        if results["status"] != "running":
            self.log_metrics(tagged_figures(results), results["steps"])
            self.experiment.set_terminated(self.run_id, _STATUSES[results["status"]])

    def finalize(self, status: str = "success") -> None:
        """Logs the checkpoints, if that was asked for, and leaves the MLflow run open.

        Lightning's method would end the run after each stage, and mark an interrupted one as failed.
        """
        if self._checkpoint_callback:
            self._scan_and_log_checkpoints(self._checkpoint_callback)

    def close(self, succeeded: bool) -> None:
        if self._is_open and self.experiment.get_run(self.run_id).info.status == "RUNNING":  # it has had no results
            self.experiment.set_terminated(self.run_id, "FINISHED" if succeeded else "FAILED")


def _sqlite_uri(path: Path) -> str:
    """Returns the SQLite URI for `path`, and refuses a path that the URI cannot hold.

    Versions of SQLAlchemy differ in what they escape, and the older ones cannot hold every path.
    """
    from sqlalchemy.engine import URL, make_url

    uri = str(URL.create("sqlite", database=str(path)))
    if make_url(uri).database != str(path):
        raise UserError(f"MLflow cannot keep a database at {path}; rename the folder, or set MLFLOW_TRACKING_URI")
    return uri
