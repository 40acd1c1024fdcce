"""What must be settled before torch and Lightning are imported."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_SPINS = 1000  # OpenMP's own 300,000 last for milliseconds
_NEVER = 10**9


def waiting_policy() -> dict[str, str]:
    """Variables that make idle threads sleep soon, and leave shared cores to others. A choice of the user's stands."""
    if "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ:
        return {}
    return {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": str(_SPINS)}


def before_torch() -> dict[str, str]:
    """The variables to set in this process. OpenMP reads them once, when torch is imported."""
    return {} if "torch" in sys.modules else waiting_policy()


@contextmanager
def without_full_collections() -> Iterator[None]:
    """For large imports and tables, during which the garbage collector would walk every object again and again."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
