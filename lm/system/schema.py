"""Builds a dataclass from plain data, checking every key against its annotation."""

import dataclasses
import difflib
import math
from collections.abc import Callable, Iterable, Mapping
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin, get_type_hints

from lm.system.errors import UserError

T = TypeVar("T")


class Limit(NamedTuple):
    description: str
    holds: Callable[[Any], bool]


Count = Annotated[int, Limit("a whole number of 1 or more", lambda n: n >= 1)]
Natural = Annotated[int, Limit("a whole number of 0 or more", lambda n: n >= 0)]
Finite = Annotated[float, Limit("a finite number", math.isfinite)]
Positive = Annotated[float, Limit("a number above 0", lambda x: x > 0)]
NonNegative = Annotated[float, Limit("a number of 0 or more", lambda x: 0 <= x < math.inf)]
Rate = Annotated[float, Limit("a number from 0 up to but not including 1", lambda x: 0 <= x < 1)]
Share = Annotated[float, Limit("a number from 0 to 1", lambda x: 0 <= x <= 1)]

_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", NoneType: "null"}


def setting(meaning: str, *, fixed: bool = False, **default: Any) -> Any:
    """Declares a field as a key of the configuration. A `fixed` key cannot change when a run is resumed.

    A run gets its value from conf/config.yaml. A `default` or `default_factory` is for code that builds the class.
    """
    can_be_hashed = "default_factory" not in default
    return dataclasses.field(metadata={"meaning": meaning, "fixed": fixed}, hash=can_be_hashed, **default)


def unknown_key(key: str, known: Iterable[str]) -> UserError:
    """Returns the error for an unknown key, with a guess and the valid keys. `known` holds dotted keys."""
    known = list(known)
    section, _, name = key.rpartition(".")
    close = [k for k in known if k.rpartition(".")[2] == name] or difflib.get_close_matches(key, known, 1, 0.75)
    prefix = f"{section}." if any(k.startswith(f"{section}.") for k in known) else ""
    choices = dict.fromkeys(k.removeprefix(prefix).split(".")[0] for k in known if k.startswith(prefix))
    guess = f" (did you mean {close[0]}?)" if close else ""
    keys = f"the keys of {section}" if prefix else "the keys"
    return UserError(f"unknown key {key}{guess}; {keys} are: {', '.join(choices)}")


def parse(kind: type[T], values: Any, section: str = "") -> T:
    prefix = f"{section}." if section else ""
    if not isinstance(values, Mapping):
        raise UserError(f"{section or 'the configuration'} must be a mapping of keys to values, not {values!r}")
    hints = get_type_hints(kind, include_extras=True)
    for key in values:
        if key not in hints:
            raise unknown_key(f"{prefix}{key}", [prefix + name for name in hints])
    for field in dataclasses.fields(kind):  # type: ignore[arg-type]
        has_default = field.default is not dataclasses.MISSING or field.default_factory is not dataclasses.MISSING
        if field.name not in values and not has_default:
            raise UserError(f"{prefix}{field.name} is missing; give it {_describe(hints[field.name])}")
    return kind(**{key: convert(hints[key], value, prefix + key) for key, value in values.items()})


def convert(hint: Any, value: Any, key: str) -> Any:
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return parse(hint, value, key)
    for option in _options(hint):
        if _accepts(option, value):
            return float(value) if get_args(option)[:1] == (float,) else value
    raise UserError(f"{key}={value} is not valid; use {_describe(hint)}")


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)


def _accepts(hint: Any, value: Any) -> bool:
    if get_origin(hint) is Annotated:
        base, limit = get_args(hint)
        return _accepts(base, value) and bool(limit.holds(value))
    if get_origin(hint) is Literal:
        return any(type(value) is type(choice) and value == choice for choice in get_args(hint))
    return type(value) in ((int, float) if hint is float else (get_origin(hint) or hint,))


def _describe(hint: Any) -> str:
    def one(option: Any) -> str:
        if get_origin(option) is Annotated:
            return str(get_args(option)[1].description)
        if get_origin(option) is Literal:
            choices = get_args(option)
            return str(choices[0]) if len(choices) == 1 else "one of " + ", ".join(dict.fromkeys(map(str, choices)))
        return _NAMES.get(option, "a mapping")

    return ", or ".join(map(one, _options(hint)))
