"""Declares the fields of the settings, and the kinds of numbers that they hold.

The text in an `Annotated` type says which values are valid. An error message quotes it.
"""

import dataclasses
import enum
from typing import Annotated, Any

from pydantic import AllowInfNan, Field, StrictFloat, StrictInt

Whole = Annotated[StrictInt, "a whole number"]
Count = Annotated[StrictInt, Field(ge=1), "a whole number of 1 or more"]
Natural = Annotated[StrictInt, Field(ge=0), "a whole number of 0 or more"]
Finite = Annotated[StrictFloat, AllowInfNan(False), "a finite number"]
Positive = Annotated[StrictFloat, Field(gt=0), "a number above 0"]
NonNegative = Annotated[Finite, Field(ge=0), "a number of 0 or more"]
Rate = Annotated[StrictFloat, Field(ge=0, lt=1), "a number from 0 up to but not including 1"]
Share = Annotated[StrictFloat, Field(ge=0, le=1), "a number from 0 to 1"]


class Role(enum.StrEnum):
    """Says how a setting is treated when runs are compared."""

    LEARNT = "learnt"  # It affects what is learnt, so it is part of the run's experiment.
    SEED = "seed"  # Runs that differ only in this are repeats of one experiment.
    INDIRECT = "indirect"  # Only its effects are compared, such as the tokens, the weights or the width.
    SPEED = "speed"  # It changes speed and nothing else.
    SHOWN = "shown"  # It changes only what is shown or stored.


@dataclasses.dataclass(frozen=True)
class Facts:
    """Describes one key of the configuration."""

    meaning: str
    role: Role = Role.LEARNT
    fixed: bool = False  # It cannot change when a run is resumed.
    path: bool = False
    secret: bool = False  # It may hold a password or a key.


def setting(
    meaning: str,
    role: Role = Role.LEARNT,
    *,
    fixed: bool = False,
    path: bool = False,
    secret: bool = False,
    **default: Any,
) -> Any:
    """Declares a field as a key of the configuration, with its `Facts`. Run `make docs` after a change.

    A run gets its value from conf/config.yaml. A `default` or `default_factory` is for code that builds the class.
    """
    can_be_hashed = "default_factory" not in default
    return dataclasses.field(metadata={Facts: Facts(meaning, role, fixed, path, secret)}, hash=can_be_hashed, **default)
