"""Changes to the process's environment that last for one block."""

import os
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def environment_with(**variables: str) -> Iterator[None]:
    """Sets `variables` during the block, and then restores the whole environment, whatever else the block has set."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)
