"""The import hook that serves the table in `lm.compat.moved`."""

import importlib
import pkgutil
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

from lm.compat import moved

CALLER_OF_A_LOST_ATTRIBUTE = 4  # as a `stacklevel`


def install() -> None:
    sys.meta_path.insert(0, _Finder())
    _serve_lost_names(sys.modules["lm"])


def warn(old: str, new: str, stacklevel: int = 3) -> None:
    """By default it blames the caller of the function that calls this."""
    warnings.warn(f"{old} is deprecated; use {new}", DeprecationWarning, stacklevel=stacklevel)


class _Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name in moved.MODULES:
            return ModuleSpec(name, _AliasLoader())  # type: ignore[arg-type]
        if not _has_lost_names(name):
            return None
        spec = PathFinder.find_spec(name, path)
        if spec is not None and spec.origin is not None:
            spec.loader = _LoaderWithLostNames(name, spec.origin)
        return spec


class _AliasLoader:
    """Gives the old path the new module itself, so that patching one patches both."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, placeholder: ModuleType) -> None:
        old = placeholder.__name__
        new = moved.MODULES[old]
        warn(old, new)
        sys.modules[old] = importlib.import_module(new)


class _LoaderWithLostNames(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _serve_lost_names(module)
        _serve_lost_attributes(module)
        if module.__name__ in moved.OPERATORS:
            importlib.import_module(moved.OPERATORS[module.__name__])


def _has_lost_names(module: str) -> bool:
    lost_a_submodule = any(old.rpartition(".")[0] == module for old in moved.MODULES)
    lost_an_attribute = any(place.partition(":")[0] == module for place in moved.ATTRIBUTES)
    return module in moved.NAMES or module in moved.OPERATORS or lost_a_submodule or lost_an_attribute


def _serve_lost_names(module: ModuleType) -> None:
    def find(name: str) -> Any:
        old = f"{module.__name__}.{name}"
        if old in moved.MODULES:
            warn(old, moved.MODULES[old])
            return importlib.import_module(moved.MODULES[old])
        place = moved.NAMES.get(module.__name__, {}).get(name)
        if place is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        warn(old, place.replace(":", "."))
        return pkgutil.resolve_name(place)

    vars(module)["__getattr__"] = find


def _serve_lost_attributes(module: ModuleType) -> None:
    for place, attributes in moved.ATTRIBUTES.items():
        module_name, _, class_name = place.partition(":")
        if module_name == module.__name__:
            for name, reader in attributes.items():
                setattr(getattr(module, class_name), name, _LostAttribute(reader))


class _LostAttribute:
    """Unlike a property, it gives way to an instance's own attribute of that name."""

    def __init__(self, reader: str) -> None:
        self._reader = reader

    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        return pkgutil.resolve_name(self._reader)(instance)
