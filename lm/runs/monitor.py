"""Describes the metric that `monitor=` names: whether lower or higher is better, and its name in results.json."""

import math
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

DEFAULT_TAG = "perplexity/valid"
MONITORED = "monitored"  # its name in results.json
_AN_ACCURACY = re.compile(r"(?!perplexity/|loss/)(.*[^a-z])?acc(uracy)?([^a-z]|$)", re.IGNORECASE)
_KINDS = {"perplexity": "ppl", "accuracy": "accuracy"}  # maps a tag's prefix to the suffix of a result's name


class Monitor(NamedTuple):
    tag: str = DEFAULT_TAG
    given_mode: str | None = None

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Monitor":
        return cls(str(settings.get("monitor") or DEFAULT_TAG), settings.get("monitor_mode"))

    @property
    def mode(self) -> str:
        return self.given_mode or ("max" if _AN_ACCURACY.match(self.tag) else "min")

    @property
    def is_default(self) -> bool:
        return self.tag == DEFAULT_TAG and self.mode == "min"

    @property
    def worst(self) -> float:
        return math.inf if self.mode == "min" else -math.inf

    def cost(self, value: float | None) -> float:
        """Returns a number that is lower for a better value. A value that is missing or not a number is the worst."""
        if value is None or math.isnan(value):
            return math.inf
        return value if self.mode == "min" else -value

    @property
    def text(self) -> str:
        """The name of the text that a built-in metric is measured on, such as `valid`."""
        return self.tag.partition("/")[2]


def tag_of(name: str) -> str:
    """Returns the tag of a figure in results.json, such as accuracy/longer for longer_accuracy."""
    text, _, end = name.rpartition("_")
    start = next(start for start in _KINDS if _KINDS[start] == end)
    return f"{start}/{text}"
