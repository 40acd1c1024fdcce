"""Callbacks that end a run at a chosen step, and an object that must never be unpickled."""

import atexit
import os
import signal
from pathlib import Path

from pytorch_lightning import Callback


class Saboteur(Callback):
    only_watches = True


class Signal(Saboteur):
    def __init__(self, number, step, rank=0):
        self.number, self.step, self.rank = number, step, rank

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step and trainer.global_rank == self.rank:
            for logger in trainer.loggers:
                logger.experiment.flush()
            os.kill(os.getpid(), self.number)


class Crash(Saboteur):
    def __init__(self, step):
        self.step = step

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step:
            raise RuntimeError("sabotage")


class SignalOnce(Saboteur):
    """Signals a run, or that trial of a sweep, unless the file `marker` says that it has been done."""

    def __init__(self, number, step, marker, trial=""):
        self.number, self.step, self.marker, self.trial = number, step, Path(marker), trial

    def on_train_batch_end(self, trainer, module, *_):
        is_chosen = Path(trainer.default_root_dir).name.startswith(str(self.trial))
        if is_chosen and module.progress.step == self.step and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), self.number)


class FailingWorker(Saboteur):
    """The second process refuses to start, or with `step` is killed there."""

    def __init__(self, step=None):
        self.step = step
        if step is None and "1" in (os.environ.get("LOCAL_RANK"), os.environ.get("SLURM_LOCALID")):
            raise ValueError("not in this process")

    def on_test_end(self, trainer, module):
        if self.step == "end" and trainer.global_rank == 1:
            atexit.register(os._exit, 7)

    def on_train_batch_end(self, trainer, module, *_):
        if module.progress.step == self.step and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


class Planted:
    """Makes a folder if it is ever unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
