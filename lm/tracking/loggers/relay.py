"""Runs a logger on a thread of its own, so that it can neither end a run nor hold it up."""

import functools
import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from types import MethodType
from typing import Any, cast

from pytorch_lightning.loggers import Logger

from lm.runs.folder import log
from lm.system.errors import first_line, warn

# These methods write, so calls to them are queued for the relay's thread.
_RELAYED = (
    *("log_metrics", "log_hyperparams", "log_graph", "save", "finalize", "after_save_checkpoint"),  # Lightning's
    *("log_results", "write", "close"),  # ours
)
_REMEMBERED = ("experiment", "name", "version")  # a Trainer reads these, and they may need the server
# These methods use the model, a file or a writer that the run goes on to change, so the run waits briefly for them.
_AWAITED = ("log_graph", "after_save_checkpoint", "finalize")
_LONGEST_BACKLOG = 100_000  # calls; beyond it the newest are lost
_LONGEST_BACKLOG_FOR_TENSORS = 100  # a `write` may hold a copy of the weights
_RETRY_SECONDS = 5.0
_TRIES = 3  # before a call is suspected of being the cause
_SILENT_SECONDS = 30.0  # a call that takes longer counts as a failure
_BRIEF_SECONDS = 2.0  # the most that a run waits for a logger
_POLL_SECONDS = 0.002


@dataclass(eq=False)
class _Call:
    method: str
    run: Callable[[], object]
    made_at: float
    failures: int = 0


class _RelayedLogger:
    """Stands in for a logger on the training thread. Callbacks still see its class, attributes and `experiment`."""

    __slots__ = ("_relay", "_wrapped")

    def __init__(self, logger: Logger, relay: "Relay") -> None:
        object.__setattr__(self, "_wrapped", logger)
        object.__setattr__(self, "_relay", relay)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._wrapped)

    def __getattr__(self, name: str) -> Any:
        if name in _REMEMBERED and hasattr(type(self._wrapped), name):
            return self._relay.remembered.get(name)
        value = getattr(self._wrapped, name)
        if name in _RELAYED:
            return functools.partial(self._relay.submit, name)
        is_own_method = isinstance(value, MethodType) and value.__self__ is self._wrapped
        # The method is bound to this wrapper, so that whatever it logs is relayed too.
        return MethodType(value.__func__, self) if is_own_method else value

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._wrapped, name, value)


class Relay:
    """Builds a logger, and from then on queues the calls to it. They are tried in order, and again if they fail.

    The logger is built on the relay's thread, since some, such as those with an SQLite connection, keep to one.
    """

    def __init__(self, name: str, build: Callable[[], Logger]) -> None:
        self.remembered: dict[str, object] = {}
        self._name = name
        self._calls: deque[_Call] = deque()
        self._has_news = threading.Event()
        self._busy_since: float | None = None  # when the call that is running began
        self._is_failing = False
        self._has_warned = False
        self._is_closing = False
        self._is_abandoned = False
        self._lost = 0
        built: Future[Logger] = Future()
        self._thread = threading.Thread(target=self._serve, args=[build, built], name=name, daemon=True)
        self._thread.start()
        self.logger = cast(Logger, _RelayedLogger(built.result(), self))

    # On the run's thread

    def submit(self, method: str, /, *args: Any, **kwargs: Any) -> None:
        function = getattr(self._logger, method)
        if not self._thread.is_alive():  # The logger is being used after the run.
            function(*args, **kwargs)
            return
        if self._seconds_in_call() > _SILENT_SECONDS:
            self._warn_once(f"has not answered for {_SILENT_SECONDS:.0f} s")
        limit = {"log_metrics": _LONGEST_BACKLOG, "write": _LONGEST_BACKLOG_FOR_TENSORS}.get(method, math.inf)
        if len(self._calls) >= limit and self._seconds_behind() > _BRIEF_SECONDS:
            self._lost += 1
            return
        copied = [dict(value) if type(value) is dict else value for value in args]  # the caller may change its own
        self._calls.append(_Call(method, functools.partial(function, *copied, **kwargs), time.monotonic()))
        if not self._is_failing:
            self._has_news.set()
        if method in _AWAITED:
            self.catch_up()

    def catch_up(self) -> None:
        """Waits until all is delivered, unless the logger is failing or is more than a moment behind."""
        while not self._is_failing and self._seconds_behind() < _BRIEF_SECONDS and self._calls:
            time.sleep(_POLL_SECONDS)

    def close(self, is_in_hurry: Callable[[], bool]) -> None:
        """Delivers the waiting calls, for as long as the logger keeps answering. In a hurry, waits briefly."""
        self._is_closing = True
        self._has_news.set()
        self._thread.join(_BRIEF_SECONDS)
        if self._thread.is_alive() and not is_in_hurry() and self._seconds_in_call() < _SILENT_SECONDS:
            warn(f"waiting for {self._name} to take the last of the run; the run is saved, and Ctrl-C stops waiting")
        while self._thread.is_alive() and not is_in_hurry() and self._seconds_in_call() < _SILENT_SECONDS:
            self._thread.join(0.1)
        self._is_abandoned = True
        if missed := self._lost + len(self._calls):
            warn(f"{self._name} has missed {missed:,} of the run's records; results.json has the final figures")

    def _seconds_in_call(self) -> float:
        since = self._busy_since
        return 0.0 if since is None else time.monotonic() - since

    def _seconds_behind(self) -> float:
        try:
            return time.monotonic() - self._calls[0].made_at
        except IndexError:
            return 0.0

    def _warn_once(self, what: str) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        if self._is_closing:
            warn(f"{self._name} {what}")
        else:
            log.warning(f"warning: {self._name} {what}; training goes on, and it will be tried again")

    # On the relay's thread

    def _serve(self, build: Callable[[], Logger], built: "Future[Logger]") -> None:
        try:
            self._logger = build()
        except BaseException as error:
            built.set_exception(error)
            return
        self._remember_properties()
        built.set_result(self._logger)
        while not self._is_closing:
            if self._is_failing or not self._calls:
                self._has_news.wait(_RETRY_SECONDS)
            self._has_news.clear()
            self._is_failing = not self._deliver()
            if not self._is_failing:
                self._remember_properties()
        self._deliver_or_drop()

    def _remember_properties(self) -> None:
        """Caches each `_REMEMBERED` property that has not yet been read successfully."""
        for name in _REMEMBERED:
            if name not in self.remembered and hasattr(type(self._logger), name):
                self._attempt(_Call(name, functools.partial(self._remember, name), time.monotonic()))

    def _remember(self, name: str) -> None:
        self.remembered[name] = getattr(self._logger, name)

    def _deliver(self) -> bool:
        """Delivers the waiting calls, and returns whether the logger has taken them all."""
        while self._calls and not self._is_closing:
            if not self._attempt(self._calls[0]):
                if self._calls[0].failures < _TRIES or not self._takes_newest_points():
                    return False
                if not self._attempt(self._calls[0]):  # the logger works, so the fault is this call's
                    self._lost += 1
            self._calls.popleft()
        return True

    def _takes_newest_points(self) -> bool:
        """Tries the newest waiting `log_metrics` call ahead of its turn, and returns whether the logger took it.

        This tells a logger that is down from one that refuses a single call, which must not block all later ones.
        """
        later = [call for call in list(self._calls)[1:] if call.method == "log_metrics"]
        if not later or not self._attempt(later[-1]):
            return False
        later[-1].run = _nothing
        later[-1].method = ""
        return True

    def _deliver_or_drop(self) -> None:
        """Gives each waiting call its last tries, and drops those that still fail.

        After a few seconds of failures the logger is taken to be down, and only `close` is still tried.
        """
        seconds_failing = 0.0
        while self._calls and not self._is_abandoned:
            call = self._calls[0]
            start = time.monotonic()
            is_worth_trying = call.method == "close" or seconds_failing < _BRIEF_SECONDS
            if not (is_worth_trying and any(self._attempt(call) for _ in range(_TRIES))):
                self._lost += 1
                seconds_failing += time.monotonic() - start
            self._calls.popleft()

    def _attempt(self, call: _Call) -> bool:
        self._busy_since = time.monotonic()
        try:
            call.run()
        except (Exception, SystemExit) as error:  # a third party's logger may raise anything, or even exit
            call.failures += 1
            self._warn_once(f"failed ({first_line(error)})")
            return False
        finally:
            self._busy_since = None
        return True


def _nothing() -> None:
    """Stands in for a call that has been delivered ahead of its turn."""
