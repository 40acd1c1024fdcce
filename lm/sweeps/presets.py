"""Copies the user's own presets into a sweep's folder, so that the folder is enough to repeat the sweep."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import yaml
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig

from lm.runs.settings import conf_folder, flatten
from lm.settings import arguments
from lm.sweeps.trust import preset_may_name_code
from lm.system import atomic, credentials
from lm.system.errors import UserError

FOLDER = "presets"


def save(sweep: Path, config: DictConfig, overrides: Sequence[str]) -> None:
    """Copies the files that the sweep's trials are composed from, except wordlm's own and any with a password."""
    places = [Path(source.path) for source in config.hydra.runtime.config_sources if source.schema == "file"]
    if all(place == conf_folder() for place in places):
        return
    for name in _names_used(config, overrides):
        file = next((path for place in places if (path := place / name).is_file()), None)
        if file is not None and not (conf_folder() / name).exists() and "/" in name and not _has_secret(file):
            with atomic.replacing(sweep / FOLDER / name) as copy:
                copy.write(file.read_bytes())


def _names_used(config: DictConfig, overrides: Sequence[str]) -> set[str]:
    loader = GlobalHydra.instance().config_loader()
    choices = []
    for override in map(arguments.parse, overrides):
        if override.key_or_group == "hydra.searchpath" or loader.get_group_options(override.key_or_group):
            values = override.sweep_string_iterator() if override.is_sweep_override() else []
            choices.append([f"{override.get_key_element()}={value}" for value in values] or [str(override.input_line)])
    names: set[str] = set()
    for chosen in itertools.product(*choices):
        try:
            defaults = loader.compute_defaults_list(config.hydra.job.config_name, list(chosen), RunMode.RUN).defaults
        except HydraException:  # The trial will report it.
            continue
        names |= {f"{default.config_path}.yaml" for default in defaults if ".." not in str(default.config_path)}
    return names


def _has_secret(file: Path) -> bool:
    settings = flatten(yaml.safe_load(file.read_bytes()) or {})
    return any(credentials.as_shown(key, value) != value for key, value in settings.items())


def trusted_place(sweep: Path, own_folders: Sequence[Path], prefers_saved: bool) -> Path | None:
    """Returns the sweep's folder of saved presets, or None if the user's own folders make it unnecessary.

    It refuses a saved preset that could run code, unless the user's own copy stands in for it.
    """
    saved = sweep / FOLDER
    is_needed = False
    for file in sorted(path for path in saved.rglob("*") if path.is_file() or path.is_symlink()):
        name = file.relative_to(saved)
        own = next((path for folder in own_folders if (path := folder / name).is_file()), None)
        if own is not None and (not prefers_saved or own.read_bytes() == file.read_bytes()):
            continue
        if name.parts[0] not in arguments.GROUPS or not file.is_file() or preset_may_name_code(file.read_bytes()):
            raise UserError(f"{file} could run code; read it, and copy it to {'conf' / name}")
        is_needed = True
    return saved.absolute() if is_needed else None
