"""What must be settled before torch and Lightning are imported."""

import atexit
import functools
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SPINS = 1000  # OpenMP's default of 300,000 spins keeps an idle thread busy for milliseconds
_NEVER = 10**9


def waiting_policy() -> dict[str, str]:
    """Returns the environment variables that make idle threads sleep soon, and leave shared cores to others.

    It returns none if the user has set either of them.
    """
    if "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return {}
    return {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": str(_SPINS)}


def before_torch() -> dict[str, str]:
    """Returns the variables to set in this process, if not too late: OpenMP reads them once, when torch is imported."""
    return {} if "torch" in sys.modules else waiting_policy()


@contextmanager
def without_full_collections() -> Iterator[None]:
    """Suspends full garbage collections during the block.

    During large imports and while large tables are built, they would walk every object again and again.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


@functools.cache
def skip_last_collection() -> None:
    """Spares the process Python's garbage collection at exit, which takes up to a second once torch is loaded."""
    atexit.register(gc.freeze)
