"""Ctrl-C and SIGTERM. Lightning's handlers exit without a checkpoint; ours only note the signal for the step's end."""

import signal
import threading
from types import FrameType
from typing import Any

_NUMBERS = (signal.SIGINT, signal.SIGTERM)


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
        """Must be called again after Lightning starts a stage, which is when it sets its own handlers."""
        if threading.current_thread() is not threading.main_thread():
            return
        for number in _NUMBERS:
            previous = signal.signal(number, self._note)
            self._callers_handlers.setdefault(number, previous)

    def disarm(self) -> None:
        while self._callers_handlers:
            number, handler = self._callers_handlers.popitem()
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def raise_if_received(self) -> None:
        if self.received:
            raise Interrupted(self.received)

    def _note(self, number: int, frame: FrameType | None) -> None:
        self.received = number
