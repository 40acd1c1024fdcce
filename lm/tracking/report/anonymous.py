"""Takes the paths of the user's machine out of what a report shows. A path keeps only its last name."""

import dataclasses
import re
from collections.abc import Callable, Sequence
from pathlib import PureWindowsPath
from typing import Any

from lm.runs import key_table
from lm.runs.reading import Run
from lm.runs.results import own_figures
from lm.runs.settings import key_of
from lm.system import credentials

# Matches the start of a URL, or of a path that begins with a slash, ~, a drive letter, . or ..
_START = r"(?:\w+://|(?:~\w*|[A-Za-z]:|\.\.?)?[/\\])"
# Matches the start of a relative path, but not a fraction such as 1/2.
_RELATIVE = r"(?![\d.]+/[\d.]+(?![\w/]))[^\s=,:\[\]{}()'\"/\\]+[/\\]"
_PATH = re.compile(
    rf"""^{_START}.+  # A value with such a start is a single path.
    | ^[^=,:\[{{'"]*?{_RELATIVE}[^,]+$  # So is a value that has a folder name, unless it is a list.
    | (?<=')(?:{_START}|[^',]*?{_RELATIVE})[^']+  # Within another value, a path runs up to its quote,
    | (?<![^\s=,:\[{{("])(?:{_START}|{_RELATIVE})[^,\]}}'"]+  # or up to a comma or a bracket.
    """,
    re.DOTALL | re.VERBOSE,
)


def _cut_paths(key: str, value: str, shorten: Callable[[str], str]) -> str:
    value = credentials.without_passwords(value)
    if key_table.is_path(key):
        return shorten(value.strip("'\""))
    if key.endswith("monitor"):  # It names a logged figure, such as perplexity/valid.
        return value
    return _PATH.sub(lambda match: shorten(match[0]), value)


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
        return _cut_paths(key, value, self.of) if isinstance(value, str) else value


def _last_name(path: str) -> str:
    return PureWindowsPath(path).name or "."  # that class takes both kinds of slash


def without_paths(runs: Sequence[Run]) -> list[Run]:
    names = _Names()
    cleared = []
    for run in runs:
        settings = {key: names.in_value(key, value) for key, value in run.settings.items()}
        figures = {key: names.in_value(key, value) for key, value in own_figures(run.results).items()}
        cleared.append(dataclasses.replace(run, results=run.results and run.results | figures | {"settings": settings}))
    return cleared


def override_without_paths(override: str) -> str:
    key, equals, value = override.partition("=")
    return key + equals + _cut_paths(key_of(override), value, _last_name)
