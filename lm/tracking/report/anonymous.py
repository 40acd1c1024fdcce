"""Takes the paths of the user's machine out of what a report shows. A path keeps only its last name."""

import dataclasses
import re
import shlex
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import Any

from lm.runs.finding import Run
from lm.runs.results import own_figures

_PATH_KEYS = ("data.path", "data.tokenizer_model", "init_from", "resume", "rerun")
_START = (
    r"(?:\w+://|(?:~\w*|[A-Za-z]:|\.\.?)?[/\\])"  # of an address, or at the root, a home folder, a drive or a parent
)
# A value that starts so is one path. Within another value, a path runs up to a comma, a bracket or a quote.
_PATH = re.compile(rf"""^{_START}.+|(?<='){_START}[^']+|(?<=[\s=,:\[{{("]){_START}[^,\]}}'"]+""", re.DOTALL)


class _Names:
    """Gives each path its last name, and a number if another path has that name too."""

    def __init__(self) -> None:
        self._paths: dict[str, list[str]] = {}

    def of(self, path: str) -> str:
        name = _last_name(path)
        alike = self._paths.setdefault(name, [])
        if path not in alike:
            alike.append(path)
        return name if alike[0] == path else f"{name} ({alike.index(path) + 1})"

    def in_value(self, key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [self.in_value(key, inner) for inner in value]
        if isinstance(value, dict):
            return {name: self.in_value(key, inner) for name, inner in value.items()}
        if not isinstance(value, str):
            return value
        return self.of(value) if key in _PATH_KEYS else _PATH.sub(lambda match: self.of(match[0]), value)


def _last_name(path: str) -> str:
    return PureWindowsPath(path).name or "."  # that class takes both kinds of slash


def without_paths(runs: Sequence[Run]) -> list[Run]:
    names = _Names()
    cleared = []
    for run in runs:
        settings = {key: names.in_value(key, value) for key, value in run.settings.items()}
        figures = {key: names.in_value(key, value) for key, value in own_figures(run.results).items()}
        cleared.append(dataclasses.replace(run, settings=settings, results=run.results | figures))
    return cleared


def commands_of(run: Run, name: str) -> list[str]:
    """Returns the commands that made the run, ready for a shell. An older run saved none, and gets `rerun=`."""
    commands = run.results.get("commands") or [[f"rerun={name}"]]
    return [shlex.join(["python", "train.py", *map(_override_without_paths, command)]) for command in commands]


def _override_without_paths(override: str) -> str:
    key, equals, value = str(override).partition("=")
    if key.lstrip("+") in _PATH_KEYS:
        return key + equals + _last_name(value.strip("'\""))
    return key.removeprefix("++") + equals + _PATH.sub(lambda match: _last_name(match[0]), value)
