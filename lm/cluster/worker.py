"""The entry point of the processes that `workers` starts. Each reports to the first process in a folder of its own."""

import os
import pkgutil
import signal
import sys
import threading
import traceback
from pathlib import Path

from lm.cluster.signals import Interrupted, Pruned
from lm.system import atomic, startup
from lm.system.errors import explain, first_line
from lm.system.lifetime import wait_until_ended

# The files in a worker's folder, which is called its mailbox.
SETTINGS = "settings.json"
READY = "ready"
ERROR = "error.txt"

_mailbox: Path | None = None


def report_ready() -> None:
    """Tells the first process that nothing has refused the run. It does nothing in a process that is not a worker."""
    if _mailbox is not None:
        (_mailbox / READY).touch()


def _exit_with(first_process: int) -> None:
    wait_until_ended(first_process)
    os._exit(1)


def main(function: str, run_folder: Path, mailbox: Path, first_process: int) -> None:
    """Calls the function of that import path with the run's settings and its folder."""
    global _mailbox
    _mailbox = mailbox
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C in start-up
    startup.skip_last_collection()
    threading.Thread(target=_exit_with, args=[first_process], daemon=True).start()
    try:
        with startup.without_full_collections():
            train = pkgutil.resolve_name(function)  # it takes seconds, in which the first process may die
        train((mailbox / SETTINGS).read_text(encoding="utf-8"), run_folder)
    except Pruned:
        return
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        message = explain(error)
        if message is None:
            traceback.print_exception(error)
        with atomic.replacing(mailbox / ERROR) as file:
            file.write((message or first_line(error)).encode(errors="replace"))
        sys.exit(1)
