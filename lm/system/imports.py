"""Where the user's own cells, layers, heads, modules, optimizers, callbacks and loggers are looked for."""

import importlib
import importlib.util
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import TypeVar

from lm.system.errors import UserError, first_line, line_in

T = TypeVar("T")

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


class ModuleMissing(UserError):
    """The file that an import path names is not there."""


def import_module_of(path: str) -> ModuleType:
    """Imports the module of a path such as `mylayers.NAME`, which must come from the user and never from a file."""
    module_name = path.rpartition(".")[0]
    try:
        with current_folder_searched(path):
            return importlib.import_module(module_name)
    except UserError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}."):
            cure = f"put {module_name.replace('.', '/')}.py in the current folder or on PYTHONPATH"
            raise ModuleMissing(f"cannot find {path}; {cure}") from None
        place = line_in(error, _file_of(module_name))
        raise UserError(f"{place}importing {module_name} raised {first_line(error)}; mend that file") from error


def import_class(path: str, base: type[T]) -> type[T]:
    """Imports the user's subclass of `base` that `path` names."""
    module = import_module_of(path)
    classes = {name: kind for name, kind in vars(module).items() if isinstance(kind, type) and issubclass(kind, base)}
    name = path.rpartition(".")[2]
    if name not in classes:
        own = [other for other, kind in classes.items() if kind.__module__ == module.__name__]
        cure = f"it has {', '.join(own)}" if own else "define it there"
        raise UserError(f"{module.__name__} has no subclass of {base.__name__} called {name}; {cure}")
    return classes[name]


def _file_of(module_name: str) -> str | None:
    try:
        with current_folder_searched(module_name):
            spec = importlib.util.find_spec(module_name)
    except Exception:  # a parent package of the module failed to import
        return None
    return None if spec is None else spec.origin
