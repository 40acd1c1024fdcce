"""Lists every key of the configuration, from the fields that declare them. `make docs` prints the list as a page."""

import dataclasses
import json
from typing import Any, NamedTuple

from lm.data.config import DataConfig
from lm.runs.settings import read_conf
from lm.training.config import Config, Recipe
from lm.training.trainer_options import TrainerOptions

_SECTIONS = {"": Config, "model.": Recipe, "data.": DataConfig, "trainer.": TrainerOptions}
_INTRODUCTION = """# Settings

Give any key as `KEY=VALUE`. The value here is that of [conf/config.yaml](../conf/config.yaml), which a preset such as
`model=medium` overrides. A fixed key cannot change when a run is [resumed](runs.md#resuming). The `trainer.` keys are
Lightning's arguments, and [most others](training.md) can be given too.

| Key | Value | Meaning | Fixed |
|---|---|---|---|
"""


class Key(NamedTuple):
    meaning: str
    fixed: bool  # when a run is resumed


def declared_keys() -> dict[str, Key]:
    """Returns each key that a user can set, by its dotted name."""
    keys = {}
    for prefix, section in _SECTIONS.items():
        for field in dataclasses.fields(section):
            if "meaning" in field.metadata:
                keys[prefix + field.name] = Key(**field.metadata)
    return keys


def configured_values() -> dict[str, Any]:
    """Returns the values of conf/config.yaml in its order, by dotted key."""
    values: dict[str, Any] = {}
    for name, value in read_conf("config").items():
        if f"{name}." in _SECTIONS:
            values |= {f"{name}.{key}": entry for key, entry in value.items()}
        else:
            values[name] = value
    return values


def settings_page() -> str:
    """Returns the text of docs/settings.md."""
    keys = declared_keys()
    values = configured_values()
    from_groups = [name for name in keys if name not in values]
    rows = []
    for name in [*from_groups, *values]:
        value = f"`{json.dumps(values[name])}`".replace('"', "") if name in values else ""
        fixed = "yes" if keys[name].fixed else ""
        rows.append(f"| `{name}` | {value} | {keys[name].meaning} | {fixed} |\n")
    return _INTRODUCTION + "".join(rows)


if __name__ == "__main__":
    print(settings_page(), end="")
