"""The three ways to compute a stack of recurrent layers."""

from lm.rnn.backends import cudnn, fused, unrolled
from lm.rnn.definition import AnyCell
from lm.rnn.spec import Backend

BACKENDS: dict[str, Backend] = {"fused": fused.run, "cudnn": cudnn.run, "unrolled": unrolled.run}
_CHECKS = {"fused": fused.check, "cudnn": cudnn.check}


def check_support(backend: str, cell: AnyCell, zoneout: bool) -> None:
    """Checks that the backend can run this cell and zoneout. If not, raises a `ValueError` that names one that can."""
    if backend in _CHECKS:
        _CHECKS[backend](cell, zoneout)
