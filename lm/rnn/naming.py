"""Finds a cell by its name. Only `find_cell` imports, and it is given only what the user has typed."""

import difflib
import json
import re
from typing import Any

from torch import nn

from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import AnyCell, DefinedCell, ModuleCell, cell_from_json
from lm.system.errors import CellError, UserError
from lm.system.imports import ModuleMissing, import_module_of

# A cell, a one-step module's class, a built-in name or an import path.
CellLike = AnyCell | type[nn.Module] | str

_named: dict[str, AnyCell] = {}  # the user's own cells, by the name that a configuration has for each


class CellNotFound(CellError):
    """The file that an import path names is not there."""


def is_import_path(name: str) -> bool:
    return re.fullmatch(r"(?!\d)\w+(\.\w+)+", name) is not None


def find_cell(cell: CellLike) -> AnyCell:
    if not isinstance(cell, str):
        return _as_cell(cell, getattr(cell, "__name__", repr(cell)))
    if cell in BUILT_IN:
        return _as_cell(BUILT_IN[cell], cell)
    if not is_import_path(cell):
        close = difflib.get_close_matches(cell, BUILT_IN, 1)
        guess = f" (did you mean {close[0]}?)" if close else ""
        raise CellError(
            f"there is no cell {cell}{guess}; use one of {', '.join(BUILT_IN)}, or an import path such as mycells.NAME"
        )
    return _as_cell(_import(cell), cell)


def path_of(cell: CellLike) -> str:
    """Returns the import path of a one-step module, however it is given."""
    if isinstance(cell, str):
        return cell
    kind = cell.module_class if isinstance(cell, ModuleCell) else cell
    return f"{kind.__module__}.{getattr(kind, '__name__', kind)}"


def _as_cell(found: object, name: str) -> AnyCell:
    if isinstance(found, DefinedCell | ModuleCell):
        return found
    if isinstance(found, type) and issubclass(found, nn.Module):
        return ModuleCell(name, found)
    raise CellError(
        f"{name} is not a cell; put @define_cell(...) on a function, or give the class of a one-step module"
    )


def _import(path: str) -> object:
    module_name, _, name = path.rpartition(".")
    try:
        module = import_module_of(path)
    except CellError:
        raise
    except ModuleMissing as error:
        raise CellNotFound(str(error).replace("cannot find", "cannot find the cell", 1)) from None
    except UserError as error:
        raise CellError(str(error)) from error
    if not hasattr(module, name):
        cells = [key for key, value in vars(module).items() if isinstance(value, DefinedCell)]
        cure = f"its cells are {', '.join(cells)}" if cells else "define it there"
        raise CellError(f"{module_name} has no cell {name}; {cure}")
    return getattr(module, name)


def name_cell(name: str, cell: AnyCell) -> None:
    """Lets `known_cell` give the user's own cell for this name."""
    _named[name] = cell


def known_cell(name: str, equations: dict[str, Any] | None) -> AnyCell:
    """Returns the cell that a configuration names. Imports nothing, since the configuration may come from a file."""
    if equations is None:
        if not is_import_path(name):
            return find_cell(name)
        if name not in _named:
            raise CellError(f"the cell {name} has not been imported; give model.cell={name} to lm.compose")
        return _named[name]
    try:
        saved = cell_from_json(json.dumps(equations), name)
    except (ValueError, TypeError) as error:
        raise CellError(f"the cell's saved equations are damaged: {error}") from error
    own = _named.get(name)
    return own if own is not None and are_same(own, saved) else saved


def are_same(a: AnyCell, b: AnyCell) -> bool:
    if isinstance(a, DefinedCell):
        return isinstance(b, DefinedCell) and a.equations == b.equations
    return isinstance(b, ModuleCell) and a.module_class is b.module_class
