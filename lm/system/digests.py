"""Hashes files, plain data, and those of the user's Python objects that have no source file to hash."""

import contextlib
import dis
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import CellType, CodeType, FunctionType, ModuleType, NoneType

from lm.system.sources import is_users

_DEEPEST = 40  # Without a limit on the depth, one object's references could reach everything in the program.


def short_hash(value: object, digits: int = 8) -> str:
    """Returns the first digits of a hash of data that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:digits]


def hash_of_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_of_object(value: object) -> str:
    """Returns a hash of what a class, a function or an object does: its code, its attributes, and what those use."""
    return short_hash(_described(value, {}, depth=0))


def _described(value: object, seen: dict[int, object], depth: int) -> object:
    """Returns a description of `value` as nested lists of strings, which changes if `value` does."""
    if isinstance(value, bool | int | float | str | bytes | NoneType):
        return repr(value)
    if id(value) in seen or depth > _DEEPEST:
        return None
    if not isinstance(value, tuple):  # Python may or may not share two equal tuples, which must not affect the hash.
        seen[id(value)] = value  # The reference keeps it alive, so that no other object gets its id.
    return [_described(part, seen, depth + 1) for part in _parts_of(value)]


def _parts_of(value: object) -> list[object]:
    if isinstance(value, set | frozenset):
        return sorted(value, key=repr)
    if isinstance(value, list | tuple):
        return list(value)
    # Lightning adds `log` and `log_dict` to a callback that has run, so they are left out.
    if isinstance(value, Mapping):
        return [item for item in value.items() if item[0] not in ("log", "log_dict") or not callable(item[1])]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *value.co_consts]
    if isinstance(value, staticmethod | classmethod | property):
        return [value.fget if isinstance(value, property) else value.__func__]
    if isinstance(value, ModuleType):
        return [_without_dunders(value) if is_users(value.__name__) else value.__name__]
    if isinstance(value, type | FunctionType) and not is_users(str(value.__module__)):
        return [value.__qualname__]
    if isinstance(value, FunctionType):
        used = {name: value.__globals__.get(name) for name in _globals_of(value.__code__)}
        enclosed = [cell.cell_contents for cell in value.__closure__ or () if cell != CellType()]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, used, enclosed]
    if isinstance(value, type):
        return [value.__bases__, _without_dunders(value)]
    # An arbitrary object can fail in any way. A lock, for example, cannot be pickled.
    with contextlib.suppress(Exception):
        if hasattr(value, "tolist"):
            return [repr(value.tolist())]
        # `copy` and `pickle` take an object apart in this way. Nothing is rebuilt here.
        reduced = value.__reduce_ex__(4)
        if isinstance(reduced, str):
            return [reduced]
        make, arguments, *state = reduced
        return [make, arguments, (state and state[0]) or {}]
    return [type(value), getattr(value, "__name__", None), getattr(value, "__dict__", None)]


def _without_dunders(holder: object) -> dict[str, object]:
    """Returns the attributes of a class or a module, without metadata such as `__doc__`. Special methods are kept."""
    return {name: part for name, part in vars(holder).items() if not name.startswith("__") or callable(part)}


def _globals_of(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _globals_of(constant)
