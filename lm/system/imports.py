"""Where the user's own cells, optimizers, callbacks and loggers are looked for."""

import importlib
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER_THE_USERS = ("lm.", "torch.")  # a run folder may name these, and may also be the current folder


@contextmanager
def current_folder_searched(import_path: str) -> Iterator[None]:
    """Lets imports search the current folder during the block, after the installed packages.

    Python itself does not search that folder for the `wordlm` command.
    """
    if import_path.startswith(_NEVER_THE_USERS):
        yield
        return
    here = os.getcwd()
    sys.path.append(here)
    importlib.invalidate_caches()  # a notebook may have only just written the file
    try:
        yield
    finally:
        last = len(sys.path) - 1 - sys.path[::-1].index(here)
        del sys.path[last]
