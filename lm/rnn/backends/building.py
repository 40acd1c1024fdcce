"""Finds out, before any work begins, whether the fused backend can be built here."""

import torch

from lm.kernels import library
from lm.rnn.backends import cudnn
from lm.rnn.definition import AnyCell, DefinedCell
from lm.system.errors import BuildError


def build_kernels(cell: AnyCell, zoneout: bool, device: torch.device) -> None:
    """Builds what `fused` needs for this cell. A `BuildError` names the quickest other backend that can run it."""
    if not isinstance(cell, DefinedCell):
        return
    try:
        library.library_for(device)
        library.cell_library_for(cell.source(), device)
    except BuildError as error:
        try:
            cudnn.check(cell, zoneout)
        except ValueError:
            error.instead = "unrolled"
        raise
