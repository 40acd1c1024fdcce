"""Finds out, before any work begins, whether the fused backend can be built here."""

import torch

from lm.kernels import library
from lm.rnn.backends import cudnn
from lm.rnn.definition import AnyCell, ModuleCell
from lm.system.errors import BuildError


def build_kernels(cell: AnyCell | None, zoneout: bool, device: torch.device) -> None:
    """Builds what `fused` needs, with this cell if any. A `BuildError` names the quickest other backend for it."""
    if isinstance(cell, ModuleCell):
        return
    try:
        library.library_for(device)
        if cell is not None:
            library.cell_library_for(cell.source(), device)
    except BuildError as error:
        try:
            if cell is not None:
                cudnn.check(cell, zoneout)
        except ValueError:
            error.instead = "unrolled"
        raise
