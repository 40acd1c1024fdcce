"""`logger=tensorboard`."""

import time
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import TensorBoardLogger

from lm.system.schema import Positive, convert

_DEFAULTS: dict[str, Any] = {
    "name": "",
    "version": "tensorboard",
    "default_hp_metric": False,
    "flush_secs": 5,
    "max_queue": 1000,
}


class RunTensorBoardLogger(TensorBoardLogger):
    def __init__(self, save_dir: str, resumed_step: int = 0, **arguments: Any) -> None:
        arguments = _DEFAULTS | arguments
        convert(Positive, arguments["flush_secs"], "logger.tensorboard.flush_secs")  # only a thread would read it
        # Purging drops what a killed process logged after its last checkpoint. It counts only if the first writer
        # asked for it too.
        super().__init__(save_dir, purge_step=resumed_step + 1, **arguments)
        _outwait_event_files(Path(self.log_dir))
        self.experiment.flush()  # opens the file, so that a wrong argument shows before the run starts


def _outwait_event_files(folder: Path) -> None:
    """TensorBoard orders a run's files by the whole second in their names, so a new one needs a later second."""
    newest = max((int(path.name.split(".")[3]) for path in folder.glob("events.out.tfevents.*")), default=0)
    time.sleep(min(max(newest + 1 - time.time(), 0), 1))
