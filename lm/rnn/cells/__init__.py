"""The built-in cells. Each file defines one under the file's name: a `define_cell` function, or a module's class."""

import importlib
import pkgutil

from torch import nn

from lm.rnn.definition import DefinedCell

BUILT_IN: dict[str, DefinedCell | type[nn.Module]] = {
    file.name: getattr(importlib.import_module(f"{__name__}.{file.name}"), file.name)
    for file in pkgutil.iter_modules(__path__)
}

globals().update(BUILT_IN)  # so that `from lm.rnn.cells import peephole` gives the cell, and not its file
