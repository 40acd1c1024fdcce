"""Lists every key of the configuration, from the fields that declare them. `make docs` writes the two lists."""

import dataclasses
import json
import pkgutil
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import yaml

from lm.data.config import DataConfig
from lm.runs.key_table import FILE
from lm.runs.settings import read_conf
from lm.system import atomic
from lm.system.fields import Facts, Role
from lm.training.config import Config, Recipe
from lm.training.trainer_options import PassedOn, TrainerOptions

_SECTIONS = {"": Config, "model.": Recipe, "data.": DataConfig, "trainer.": TrainerOptions}
_INTRODUCTION = """# Settings

Give any key as `KEY=VALUE`. The values here are those of `conf/config.yaml`. A preset replaces many of them, and so
does the default recipe. To see the values with a preset, run `python train.py model=medium --cfg job`.

A fixed key cannot change when you [resume](runs.md#resuming) a run.
A key's role says what it means for [a comparison](comparing.md#what-is-pooled):

| Role | The key |
|---|---|
| learnt | changes what the model learns |
| seed | tells apart the runs that are pooled |
| indirect | counts only through what it leads to, such as the tokens or the width |
| speed | changes the speed, and at most the rounding |
| shown | changes only what is shown or stored; the exception is a callback that changes the training |
"""
_HEADINGS = {
    "": "## The run\n",
    "model.": "## The model and its recipe\n",
    "data.": "## The text\n",
    "trainer.": "## The trainer\n\nYou can also give [most of Lightning's other arguments](training.md#the-trainer).\n",
}
_TABLE_HEAD = "| Key | Value | Meaning | Role | Fixed |\n|---|---|---|---|---|\n"


# Hydra's keys have no fields of ours.
_HYDRAS_KEYS = {
    "hydra": Facts("Hydra's own section", Role.SHOWN),
    "hydra.run.dir": Facts("the run's folder", Role.SHOWN, path=True),
    "hydra.sweep.dir": Facts("the sweep's folder", Role.SHOWN, path=True),
    "hydra.sweeper.storage": Facts("Optuna's database", Role.SHOWN, secret=True),
}


def _facts_of(section: type, prefix: str) -> dict[str, Facts]:
    return {prefix + each.name: each.metadata[Facts] for each in dataclasses.fields(section) if Facts in each.metadata}


def declared_keys() -> dict[str, Facts]:
    """Returns each key of conf/config.yaml and its groups, by its dotted name."""
    return {key: facts for prefix, section in _SECTIONS.items() for key, facts in _facts_of(section, prefix).items()}


def key_table() -> str:
    """Returns the text of lm/runs/key_table.yaml."""
    keys = declared_keys() | _facts_of(PassedOn, "trainer.") | _HYDRAS_KEYS
    for name, callback in read_conf("callbacks/default").items():
        if not pkgutil.resolve_name(callback["_target_"]).only_watches:
            keys[f"callbacks.{name}"] = Facts("a callback that can do more than watch")
    table = {str(role): [key for key, facts in keys.items() if facts.role == role] for role in Role}
    for fact in ("fixed", "path", "secret"):
        table[fact] = [key for key, facts in keys.items() if getattr(facts, fact)]
    hints = {prefix + each.name: each.type for prefix, kind in _SECTIONS.items() for each in dataclasses.fields(kind)}
    table["text"] = [key for key in keys if key in hints and _may_be_text(hints[key])]
    heading = "# `make docs` writes this file from the fields of lm.training.Config. Do not edit it.\n"
    return heading + yaml.safe_dump(table, sort_keys=False, default_flow_style=None, width=110)


def _may_be_text(hint: Any) -> bool:
    if get_origin(hint) is Literal:
        return any(isinstance(value, str) for value in get_args(hint))
    if get_origin(hint) is Annotated:
        return _may_be_text(get_args(hint)[0])
    return hint is str or (get_origin(hint) in (Union, UnionType) and any(map(_may_be_text, get_args(hint))))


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
    """Returns the text of docs/reference/settings.md."""
    keys = declared_keys()
    values = configured_values()
    from_groups = [name for name in keys if name not in values]
    tables = dict.fromkeys(_HEADINGS, _TABLE_HEAD)
    for name in [*from_groups, *values]:
        value = f"`{json.dumps(values[name])}`".replace('"', "") if name in values else ""
        fixed = "yes" if keys[name].fixed else ""
        section = name[: name.rfind(".") + 1]
        tables[section] += f"| `{name}` | {value} | {keys[name].meaning} | {keys[name].role} | {fixed} |\n"
    return "\n".join([_INTRODUCTION, *(f"{_HEADINGS[section]}\n{table}" for section, table in tables.items())])


if __name__ == "__main__":
    atomic.write_text(FILE, key_table())
    atomic.write_text(Path("docs/reference/settings.md"), settings_page())
