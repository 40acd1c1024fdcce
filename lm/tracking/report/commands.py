"""Builds the command lines that reproduce a run."""

import json
import re
import shlex
from typing import Any

from lm.runs.experiment import CHANGES, CODE, FIRST_WEIGHTS, MONITORED_TEXT, OVERLAP, TEXT, is_callback_object
from lm.runs.reading import Run
from lm.runs.settings import flatten, key_of, preset, read_conf, with_defaults
from lm.tracking.report.anonymous import override_without_paths

# These keys never become overrides. Each is a hash or a measurement, or is already reflected in the other settings.
_NO_OVERRIDES = (
    TEXT,
    MONITORED_TEXT,
    FIRST_WEIGHTS,
    OVERLAP,
    CODE,
    CHANGES,
    "model.cell_equations",
    "minutes",
    "trainer.max_time",
    "data.name",
)
_NEEDLESS_PLUS = re.compile(r"^\+\+(?=(trainer|model|logger)\.)")
_NEEDS_NO_QUOTES = re.compile(r"(?!(null|true|false|inf|nan)$)[A-Za-z_/][\w./-]*|\d+-[a-z]+", re.IGNORECASE)


def commands_of(run: Run) -> list[str]:
    """Returns the run's commands, quoted for a shell. A `rerun=` is replaced with the overrides that it stands for."""
    commands = run.results.get("commands", [])
    stands_alone = commands and "rerun" not in map(key_of, commands[0])
    if run.results.get("experiment") and not stands_alone and CHANGES not in run.settings:
        commands = [_overrides_that_give(run)]
    return list(map(_as_line, commands))


def _as_line(overrides: list[str]) -> str:
    words = [_NEEDLESS_PLUS.sub("", override_without_paths(override)) for override in overrides]
    return shlex.join(["python", "train.py", *words])


def _overrides_that_give(run: Run) -> list[str]:
    """Returns overrides for the run's preset and dataset, and for every setting that differs from their defaults."""
    settings = run.settings | {"model.parameters": None}
    name = settings.get("model.name")
    groups = [f"model={name}"] if preset(name) else []
    text = settings["data.name"]
    groups.append(f"data={text}")
    sections = {"model": preset(name) or preset("auto"), "data": read_conf(f"data/{text}")}
    usual = flatten(with_defaults(sections)) | {"backend": "fused", "trainer.precision": None}  # A preset may set it.
    keys = [key for key in settings if not key.startswith(_NO_OVERRIDES) and settings[key] != usual.get(key)]
    keys = [key for key in keys if not is_callback_object(key)]
    return [*groups, *(f"{'' if key in usual else '++'}{key}={_in_grammar(settings[key])}" for key in keys)]


def _in_grammar(value: Any) -> str:
    """Formats a value in Hydra's override syntax."""
    if isinstance(value, list):
        return f"[{','.join(map(_in_grammar, value))}]"
    if isinstance(value, str) and not _NEEDS_NO_QUOTES.fullmatch(value):
        return "'" + value.replace("'", "\\'") + "'"
    return value if isinstance(value, str) else json.dumps(value)
