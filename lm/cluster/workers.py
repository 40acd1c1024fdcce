"""Starts and watches the other processes of a run on this machine.

Lightning's launcher would run the whole command line again, and so a whole sweep. These processes
are handed one run's resolved settings instead.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from lm.cluster import signals
from lm.cluster.signals import Interrupted, SignalTrap
from lm.cluster.worker import ERROR, READY, SETTINGS
from lm.system import atomic, package
from lm.system.errors import UserError

_POLL_SECONDS = 0.1
_SECONDS_TO_EXIT = 10  # how long a failed worker has to exit, and this process has to notice by itself


def is_lost_peer(error: BaseException) -> bool:
    """Returns whether the error means that another process has gone, by its text, since torch has no type for it."""
    words = r"Connection (closed|reset)|Broken pipe|remote process exited|Failed to recv"
    return isinstance(error, RuntimeError) and re.search(words, str(error)) is not None


class Work(NamedTuple):
    """Describes the call that each worker makes: `function(config, folder)`. `config` is serialised."""

    function: Callable[[str, Path], object]
    config: str
    folder: Path


class _Worker:
    def __init__(self, local_rank: int, work: Work) -> None:
        """Starts a worker with this process's module search path, so it finds the user's callbacks and optimizer."""
        self._local_rank = local_rank
        self._temporary = tempfile.TemporaryDirectory(prefix="wordlm-worker-")
        self._mailbox = Path(self._temporary.name)
        atomic.write_text(self._mailbox / SETTINGS, work.config)
        search = [str(package.FOLDER.parent), *map(os.path.abspath, sys.path)]
        environment = os.environ | {"LOCAL_RANK": str(local_rank), "PYTHONPATH": os.pathsep.join(search)}
        function = f"{work.function.__module__}:{work.function.__qualname__}"
        arguments = [function, str(work.folder), str(self._mailbox), str(os.getpid())]
        command = [sys.executable, "-P", "-m", "lm.cluster", *arguments]
        self.process = subprocess.Popen(command, env=environment)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._temporary.cleanup()

    @property
    def is_ready(self) -> bool:
        return (self._mailbox / READY).exists()

    def failure(self) -> Exception | None:
        """Returns an exception that says why the worker ended, or None if it is running or has ended normally."""
        code = self.process.poll()
        if code is None or (code == 0 and self.is_ready):
            return None
        number = -code if code < 0 else code - 128
        if number in signals.NUMBERS:
            return Interrupted(number)
        report = self._mailbox / ERROR
        if report.exists():
            return UserError(f"process {self._local_rank}: {report.read_text(encoding='utf-8')}")
        how = f"was killed by signal {number}" if code < 0 else f"exited with status {code}"
        return UserError(f"process {self._local_rank} {how}; if memory ran out, lower trainer.devices")


def _first_failure(workers: list[_Worker]) -> Exception | None:
    return next(filter(None, map(_Worker.failure, workers)), None)


def _wait_until_ready(workers: list[_Worker], trap: SignalTrap) -> None:
    """Waits until every worker is ready, and raises if one fails or a signal arrives.

    Left to itself, torch would wait half an hour for a worker that has died, and ignore Ctrl-C.
    """
    while not all(worker.is_ready for worker in workers):
        trap.raise_if_received()
        failure = _first_failure(workers)
        if failure is not None:
            raise failure
        time.sleep(_POLL_SECONDS)


def _awaited_failure(workers: list[_Worker]) -> Exception | None:
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    while _first_failure(workers) is None and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)
    return _first_failure(workers)


def _watch(workers: list[_Worker], done: threading.Event, on_stuck: Callable[[Exception], None] | None) -> None:
    """Ends this process if a worker fails and the main thread does not notice in time.

    NCCL does not notice a dead peer, and no exception can reach a thread that waits in it.
    """
    while (failure := _first_failure(workers)) is None:
        if done.wait(_POLL_SECONDS * 10):
            return
    if done.wait(_SECONDS_TO_EXIT):
        return
    try:
        print(f"error: {failure}", file=sys.stderr, flush=True)
        if on_stuck is not None:
            on_stuck(failure)
    finally:
        os._exit(1)


@contextmanager
def supervised_workers(
    count: int, work: Work, trap: SignalTrap, on_stuck: Callable[[Exception], None] | None
) -> Iterator[None]:
    """Runs `count` workers during the block, and raises a worker's failure in this process.

    If the failure cannot be raised because this process is stuck, it is passed to `on_stuck` and the process ends.
    """
    if count == 0:
        yield
        return
    workers: list[_Worker] = []
    done = threading.Event()
    try:
        for local_rank in range(1, count + 1):
            workers.append(_Worker(local_rank, work))
        _wait_until_ready(workers, trap)
        threading.Thread(target=_watch, args=(workers, done, on_stuck), daemon=True).start()
        yield
        done.set()
        for worker in workers:  # a user's callback may still have work to do
            worker.process.wait()
        late_failure = _first_failure(workers)
        if isinstance(late_failure, UserError):
            raise late_failure
    except RuntimeError as error:
        done.set()
        failure = _awaited_failure(workers) if is_lost_peer(error) else None
        if failure is not None:
            raise failure from error
        raise
    finally:
        done.set()
        for worker in workers:
            worker.stop()
