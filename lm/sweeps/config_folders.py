"""Remembers the folders of configuration files that a sweep was started with, so that `resume=` finds them again.

Their files can name code to import, so the note is in the user's cache, and never in the sweep's own folder.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path

from omegaconf import DictConfig

from lm.runs.finding import is_sweep
from lm.runs.settings import conf_folder, labs_conf_folder
from lm.system import atomic
from lm.system.cache import cache_folder

_USERS_PROVIDERS = ("command-line", "hydra.searchpath in command-line", "hydra.searchpath in main")


def _note_of(sweep: Path) -> Path:
    return cache_folder() / "sweeps" / f"{hashlib.sha256(os.fsencode(sweep.resolve())).hexdigest()[:24]}.json"


def remember(sweep: Path, config: DictConfig) -> None:
    sources = [source for source in config.hydra.runtime.config_sources if source.provider in _USERS_PROVIDERS]
    places = [
        f"{each.schema}://{os.path.abspath(each.path) if each.schema == 'file' else each.path}" for each in sources
    ]
    found_anyway = [f"file://{folder}" for folder in (conf_folder(), labs_conf_folder())]
    places = [place for place in places if place not in found_anyway and not _is_in_a_sweep(place)]
    with contextlib.suppress(OSError):  # the cache may be read-only
        if places:
            atomic.write_json(_note_of(sweep), places)
        else:
            _note_of(sweep).unlink(missing_ok=True)


def _is_in_a_sweep(place: str) -> bool:
    return is_sweep(Path(place.removeprefix("file://")).parent)


def remembered(sweep: Path) -> list[str]:
    """Returns the places as `hydra.searchpath` takes them."""
    try:
        return [str(place) for place in json.loads(_note_of(sweep).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []
