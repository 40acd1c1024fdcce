"""Traps the signals that stop a run. Lightning's handlers exit without a checkpoint; ours only note the signal."""

import signal
import threading
from types import FrameType
from typing import Any

from lm.cluster import slurm


def _those_that_exist(*names: str) -> tuple[int, ...]:
    """Returns the numbers of the named signals that this system has. Windows lacks most of them."""
    return tuple(getattr(signal, name) for name in names if hasattr(signal, name))


_WARNINGS = _those_that_exist("SIGUSR1", "SIGUSR2")  # a scheduler sends these before it ends a job
_HANG_UPS = _those_that_exist("SIGHUP")
NUMBERS = (signal.SIGINT, signal.SIGTERM, *_HANG_UPS, *_WARNINGS)


class Pruned(Exception):
    """Raised in every process of a trial that the search has pruned."""


class Interrupted(Exception):
    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number
        self.exit_code = 128 + number


class SignalTrap:
    def __init__(self) -> None:
        self.received = 0
        self._callers_handlers: dict[int, Any] = {}

    def arm(self) -> None:
        """Installs the trap's handlers. Call it again after Lightning starts a stage, when Lightning sets its own."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in NUMBERS:
            if number in _HANG_UPS and signal.getsignal(number) == signal.SIG_IGN:  # under nohup
                continue
            previous = signal.signal(number, self._note)
            self._callers_handlers.setdefault(number, previous)

    def disarm(self) -> None:
        while self._callers_handlers:
            number, handler = self._callers_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def pass_warning_on(self, interruption: Interrupted) -> None:
        """Requeues the job if a scheduler has warned it. Call it once the run is saved and after `disarm`."""
        number = self.received if self.received in _WARNINGS else interruption.number
        if number not in _WARNINGS:
            return
        callers_handler = signal.getsignal(number)
        if callable(callers_handler):  # submitit's handler requeues the job
            callers_handler(number, None)
        else:
            slurm.requeue()

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received not in _WARNINGS:  # a preempted job gets SIGTERM too
            self.received = number
