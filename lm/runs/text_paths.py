"""Remembers where a model's text is on this machine. The model holds no path, so that it can be shared."""

import contextlib
import glob
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

from lm.runs.results import read_results
from lm.runs.settings import saved_settings
from lm.system import atomic
from lm.system.cache import cache_folder
from lm.system.errors import UserError


def _note_of(token_hashes: Mapping[str, str]) -> Path:
    key = json.dumps(token_hashes, sort_keys=True)
    return cache_folder() / "texts" / f"{hashlib.sha256(key.encode()).hexdigest()[:24]}.json"


def _remembered(token_hashes: Mapping[str, str]) -> list[str]:
    try:
        return [path for path in json.loads(_note_of(token_hashes).read_bytes()) if isinstance(path, str)]
    except (OSError, ValueError, TypeError):
        return []


def _may_exist(path: str) -> bool:
    return os.path.exists(path) or glob.has_magic(path)


def remember(token_hashes: Mapping[str, str], path: str | None) -> None:
    """Notes in the user's cache where the text with these tokens is. It may be in several places."""
    if path is None:
        return
    paths = dict.fromkeys([os.path.abspath(path), *filter(_may_exist, _remembered(token_hashes))])
    with contextlib.suppress(OSError):  # the cache may be read-only
        atomic.write_json(_note_of(token_hashes), list(paths))


def find(run: Path | None, token_hashes: Mapping[str, str], own_path: str | None) -> list[str]:
    """Returns the places where a model's text may be. If none still exists, it returns the first that is known.

    A path from the `run` that holds the model, or else `own_path`, which only an old model has, stands alone.
    The cache may know several, and any of them may have been edited since.
    """
    paths = [own_path]
    with contextlib.suppress(OSError, UserError, KeyError, TypeError):
        if run is not None and read_results(run)["token_hashes"] == token_hashes:
            paths.insert(0, saved_settings(run)["data"]["path"])
    named = [path for path in paths if isinstance(path, str)]
    remembered = _remembered(token_hashes)
    return list(filter(_may_exist, named))[:1] or list(filter(_may_exist, remembered)) or (named + remembered)[:1]
