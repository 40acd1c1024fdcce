"""Lets the trials of joblib's launcher save their checkpoints. joblib would kill them, or leave them orphaned."""

import os
import signal
import sys
import threading
import time
import warnings
from pathlib import Path
from types import FrameType
from typing import Any

import psutil
from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lm.cluster.signals import NUMBERS, SignalTrap
from lm.runs.finding import is_being_written, run_folders
from lm.system.lifetime import wait_until_ended

_SECONDS_TO_SAVE = 30
_PAUSE = 0.2
trial_is_running = threading.RLock()


def _leave_signals_to_trials(parent: int) -> None:
    """Sets up a joblib worker to survive signals between trials, and to end when its parent does.

    If a signal ended a worker between two trials, joblib would kill all the others at once.
    """
    SignalTrap().arm()
    threading.Thread(target=_end_with, args=[parent], daemon=True).start()


def _end_with(parent: int) -> None:
    wait_until_ended(parent)
    while not trial_is_running.acquire(timeout=_PAUSE):
        os.kill(os.getpid(), signal.SIGTERM)
    os._exit(1)


def _stop_trials(folder: Path, workers: list[int]) -> None:
    """Sends the workers SIGTERM until their trials have stopped writing or the time to save is up.

    The signal is repeated because a worker that is still starting its trial misses it.
    """
    deadline = time.monotonic() + _SECONDS_TO_SAVE
    while time.monotonic() < deadline and any(map(is_being_written, run_folders(folder))):
        for worker in filter(psutil.pid_exists, workers):
            os.kill(worker, signal.SIGTERM)
        time.sleep(_PAUSE)


def _exit(number: int, frame: FrameType | None) -> None:
    sys.exit(128 + number)


class GentleJoblib(Callback):
    def __init__(self) -> None:
        self._callers_handlers: dict[int, Any] = {}

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if "joblib" not in config.hydra.launcher._target_:
            return
        from joblib.parallel import LokyBackend, register_parallel_backend

        folder = Path(config.hydra.sweep.dir)

        class Backend(LokyBackend):
            def __init__(self, **options: Any) -> None:
                super().__init__(initializer=_leave_signals_to_trials, initargs=(os.getpid(),), **options)

            def abort_everything(self, ensure_ready: bool = True) -> None:
                _stop_trials(folder, list(self._workers._processes or ()))
                super().abort_everything(ensure_ready)

        # joblib warns when it replaces a worker whose memory has grown. That happens between trials and is harmless.
        warnings.filterwarnings("ignore", "A worker stopped while")
        register_parallel_backend("loky", Backend)  # the launcher accepts no other name
        if threading.current_thread() is threading.main_thread():
            heeded = [number for number in NUMBERS if signal.getsignal(number) == signal.SIG_DFL]
            self._callers_handlers = {number: signal.signal(number, _exit) for number in heeded}

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        if "joblib" not in config.hydra.launcher._target_:
            return
        from joblib.parallel import LokyBackend, register_parallel_backend

        register_parallel_backend("loky", LokyBackend)
        for number, handler in self._callers_handlers.items():
            signal.signal(number, handler)
