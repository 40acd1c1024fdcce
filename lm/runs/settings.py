"""A run's settings as plain data: their defaults, a run's config.yaml, and dotted keys."""

import copy
import functools
import glob
import hashlib
from pathlib import Path
from typing import Any

import yaml

from lm.runs.migrations import settings as migrations
from lm.system import credentials, package
from lm.system.errors import UserError

# Sections within sections, as in YAML. `lm.training.config.Config` is their checked form.
Settings = dict[str, Any]

_SECTIONS = ("model", "data", "trainer")
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # ten times as fast, where PyYAML was built with it


def conf_folder() -> Path:
    return package.CONF_PARENT / "conf"


def labs_conf_folder() -> Path | None:
    """Returns the conf/ of the current folder, which adds to our groups, or None if there is no such other folder."""
    folder = Path("conf").absolute()
    return folder if folder.is_dir() and not folder.samefile(conf_folder()) else None


def conf_files(pattern: str) -> list[Path]:
    """Returns the files that a pattern such as `model/*` matches: ours first, as in Hydra's search, then the lab's."""
    folders = filter(None, [conf_folder(), labs_conf_folder()])
    return [path for folder in folders for path in sorted(folder.glob(f"{pattern}.yaml"))]


def read_conf(name: str) -> Settings:
    """Returns the settings that a file such as `trainer/bf16` sets by itself, without Hydra's own keys."""
    settings = _read_yaml(conf_files(glob.escape(name))[0])
    settings.pop("defaults", None)
    settings.pop("hydra", None)
    return settings


def _read_yaml(path: Path) -> Settings:
    try:
        return dict(yaml.load(path.read_bytes(), _LOADER) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a YAML mapping ({' '.join(str(error).split())}); fix the file") from error


@functools.cache
def _defaults() -> Settings:
    return read_conf("config") | {"logger": read_conf("logger/tensorboard")}


def with_defaults(settings: Settings) -> Settings:
    """Gives each key that `settings` lacks the value in conf/config.yaml. Saved settings must be migrated first."""
    defaults = copy.deepcopy(_defaults())
    complete = defaults | settings
    for name in _SECTIONS:
        if isinstance(complete[name], dict):
            complete[name] = defaults[name] | complete[name]
    return complete


def saved_settings(folder: Path) -> Settings:
    path = folder / "config.yaml"
    content = path.read_bytes()
    has_surrogates = b"\\uDC" in content  # from a path that is not UTF-8; the quick loader refuses them
    try:
        saved = yaml.load(content, yaml.SafeLoader if has_surrogates else _LOADER)
    except yaml.YAMLError:
        saved = None
    if not isinstance(saved, dict):
        raise UserError(f"{path} is damaged; restore it, or start anew with init_from={folder}")
    if not saved:  # a trial that was refused before its settings were known
        return saved
    return with_defaults(migrations.run_settings(saved))


def flatten(section: Settings, prefix: str = "") -> dict[str, Any]:
    """Returns each value of the nested settings under its dotted key."""
    flat: dict[str, Any] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            flat |= flatten(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def get_key(settings: Any, key: str) -> Any:
    """Returns the value under a dotted key, or None if there is none."""
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def set_key(settings: Settings, key: str, value: Any) -> None:
    """Puts a value under a dotted key, and makes any section that is missing."""
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    settings[name] = value


def key_of(override: str) -> str:
    return override.partition("=")[0].lstrip("+~")


def targets_in(value: Any) -> list[Any]:
    """Returns every `_target_` within `value`, at any depth."""
    if isinstance(value, dict):
        own = [value["_target_"]] if "_target_" in value else []
        return own + targets_in(list(value.values()))
    if isinstance(value, list):
        return [target for item in value for target in targets_in(item)]
    return []


def for_tables(settings: Settings) -> dict[str, Any]:
    """Returns each value under its dotted key, with a digest in place of the equations of a user's cell."""
    model = settings.get("model")
    if isinstance(model, dict) and "cell_equations" in model:
        model = dict(model)
        equations = model.pop("cell_equations")
        if equations is not None:
            model["cell_equations"] = hashlib.sha256(yaml.safe_dump(equations).encode()).hexdigest()[:8]
        settings = settings | {"model": model}
    flat = flatten(settings)  # A run of release 0.3 may have saved a password under `extra`.
    return flat | {key: credentials.as_shown(key, value) for key, value in flat.items() if key.startswith("extra.")}


def preset(name: object) -> Settings:
    """Returns the `model` section that `model=NAME` gives, or an empty one if there is no such preset."""
    files = [path for path in conf_files("model/*") if path.stem == name]
    if not files:
        return {}
    section: Settings = copy.deepcopy(_defaults()["model"])
    for entry in _read_yaml(files[0]).get("defaults") or []:
        if isinstance(entry, str) and entry != name:
            section = _merged(section, preset(entry))
    return _merged(section, read_conf(f"model/{name}"))


def _merged(section: Settings, over: Settings) -> Settings:
    """Merges as Hydra does: a mapping such as `layer_args` keeps the keys that `over` lacks."""
    both = [key for key in over if isinstance(over[key], dict) and isinstance(section.get(key), dict)]
    return section | over | {key: section[key] | over[key] for key in both}


def with_secrets(key: str, value: Any) -> Any:
    """Returns the value of a dotted key with the real passwords, which the user must have given to this command."""
    try:
        return credentials.reveal(key, value)
    except KeyError as error:
        raise UserError(f"a run does not save the password or key in {error.args[0]}; give that key again") from None
