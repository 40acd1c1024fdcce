"""Declares the fields of the settings, and the kinds of numbers that they hold.

The text in an `Annotated` type says which values are valid. An error message quotes it.
"""

import dataclasses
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


def setting(meaning: str, *, fixed: bool = False, **default: Any) -> Any:
    """Declares a field as a key of the configuration. A `fixed` key cannot change when a run is resumed.

    A run gets its value from conf/config.yaml. A `default` or `default_factory` is for code that builds the class.
    """
    can_be_hashed = "default_factory" not in default
    return dataclasses.field(metadata={"meaning": meaning, "fixed": fixed}, hash=can_be_hashed, **default)
