"""Lets a worker notice that the process which started it has gone."""

import contextlib
import time

import psutil

_POLL_SECONDS = 0.2


def wait_until_ended(pid: int) -> None:
    """Returns when that process has ended, even if its own parent has yet to collect it."""
    with contextlib.suppress(psutil.NoSuchProcess):
        process = psutil.Process(pid)
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_POLL_SECONDS)
