"""Has pydantic check plain data against a type, and words its first complaint as one line."""

import dataclasses
import functools
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from lm.system.errors import UserError, unknown_key

T = TypeVar("T")

_NAMES = {bool: "true or false", str: "text", NoneType: "null"}
_adapter = functools.cache(TypeAdapter)


def parse(kind: type[T], values: Any, section: str = "") -> T:
    """Builds the dataclass `kind` from a mapping. Errors name its keys as those of `section`."""
    parsed: T = convert(kind, values, section)
    return parsed


def convert(hint: Any, value: Any, key: str) -> Any:
    """Returns `value` as the type `hint`, or raises a `UserError` that calls it `key`."""
    try:
        return _adapter(hint).validate_python(value, extra="forbid")
    except ValidationError as error:
        complaint = error.errors()[0]
    cause = complaint.get("ctx", {}).get("error")  # from a dataclass's own check
    raise cause if isinstance(cause, UserError) else _in_one_line(complaint, hint, value, key)


def _in_one_line(complaint: ErrorDetails, hint: Any, value: Any, key: str) -> UserError:
    for name in complaint["loc"]:  # down through the sections, to the field that is wrong
        if not dataclasses.is_dataclass(hint):
            break
        hints = get_type_hints(hint, include_extras=True)
        prefix = f"{key}." if key else ""
        key = f"{prefix}{name}"
        if name not in hints:
            return unknown_key(key, [prefix + known for known in hints])
        hint = hints[str(name)]
        if name not in value:
            return UserError(f"{key} is missing; give it {_valid_values(hint)}")
        value = value[name]
    if dataclasses.is_dataclass(hint):
        return UserError(f"{key or 'the configuration'} must be a mapping of keys to values, not {value!r}")
    return UserError(f"{key}={value} is not valid; use {_valid_values(hint)}")


def _valid_values(hint: Any) -> str:
    origin = get_origin(hint)
    parts = get_args(hint)
    if origin in (Union, UnionType):
        return ", or ".join(map(_valid_values, parts))
    if origin is Annotated:
        return parts[-1] if isinstance(parts[-1], str) else _valid_values(parts[0])
    if origin is Literal:
        return str(parts[0]) if len(parts) == 1 else "one of " + ", ".join(dict.fromkeys(map(str, parts)))
    return _NAMES.get(hint, "a mapping from names to values")
