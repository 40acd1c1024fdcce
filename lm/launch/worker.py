"""The entry point of the processes that `workers` starts. A pipe links each to the first process."""

import contextlib
import functools
import json
import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from pathlib import Path

from lm.launch.signals import Interrupted
from lm.runs.settings import Settings
from lm.system.errors import explain, first_line

LINK_VARIABLE = "WORDLM_LINK"  # the pipe's file descriptor
READY = b""  # any other message is an error


@functools.cache
def _link() -> Connection | None:
    descriptor = os.environ.pop(LINK_VARIABLE, None)
    return None if descriptor is None else Connection(int(descriptor))


def _send(message: bytes) -> None:
    link = _link()
    if link is not None:
        link.send_bytes(message)


def report_ready() -> None:
    """It does nothing in a process that is not a worker."""
    _send(READY)


def _exit_with_first_process() -> None:
    link = _link()
    if link is None:
        return
    with contextlib.suppress(EOFError, OSError):
        link.recv_bytes()
    os._exit(1)


def _train(folder: Path, settings: Settings) -> None:
    from lm.launch.cells import confirm_saved_cell  # these take seconds, in which the first process may die
    from lm.launch.run import train

    model = settings["model"]
    if model.get("cell_equations") is None:  # then the user has named the cell to the first process
        confirm_saved_cell(model, model["cell"], folder)
    train(settings, folder)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback for a Ctrl-C in start-up
    _link()
    threading.Thread(target=_exit_with_first_process, daemon=True).start()
    try:
        _train(Path(sys.argv[1]), json.loads(sys.argv[2]))
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        message = explain(error)
        if message is None:
            traceback.print_exception(error)
        _send((message or first_line(error)).encode(errors="replace"))
        sys.exit(1)


if __name__ == "__main__":
    from lm.launch import worker  # the copy that the rest of wordlm imports

    worker.main()
