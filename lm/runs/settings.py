"""A run's settings as plain data: their defaults, a run's config.yaml, and dotted keys."""

import copy
import functools
import glob
import hashlib
from pathlib import Path
from typing import Any

import yaml

from lm.runs import migrations
from lm.system import package
from lm.system.errors import UserError

# Sections within sections, as in YAML. `lm.training.config.Config` is their checked form.
Settings = dict[str, Any]

_SECTIONS = ("model", "data", "trainer")
# These keys change what is shown or stored, not what is learnt.
_INCIDENTAL = (
    *("trainer.enable_progress_bar", "trainer.log_every_n_steps", "trainer.logger"),
    *("checkpoint_minutes", "snapshots", "allow_changes"),
)
SPEED_KEYS = ("backend", "threads", "trainer.devices")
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
    path = conf_files(glob.escape(name))[0]
    try:
        settings: Settings = dict(yaml.load(path.read_bytes(), _LOADER) or {})
    except (yaml.YAMLError, TypeError, ValueError) as error:
        raise UserError(f"{path} is not a YAML mapping ({' '.join(str(error).split())}); mend it") from error
    settings.pop("defaults", None)
    settings.pop("hydra", None)
    return settings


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
    return with_defaults(migrations.settings(saved))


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


def for_tables(settings: Settings) -> dict[str, Any]:
    """Returns each value under its dotted key, with a digest in place of the equations of a user's cell."""
    model = settings.get("model")
    if isinstance(model, dict) and "cell_equations" in model:
        model = dict(model)
        equations = model.pop("cell_equations")
        if equations is not None:
            model["cell_equations"] = hashlib.sha256(yaml.safe_dump(equations).encode()).hexdigest()[:8]
        settings = settings | {"model": model}
    return flatten(settings)


def affects_learning(key: str) -> bool:
    if key.startswith("callbacks"):
        return "patience" in key
    return key not in _INCIDENTAL and not key.startswith("logger")


def may_change(key: str) -> bool:
    """Returns whether a resumed sweep may change this key, because trials that differ in it still compare."""
    return key.startswith("hydra") or key in SPEED_KEYS or not affects_learning(key)


def learning_settings(settings: Settings) -> dict[str, Any]:
    """Returns the settings that affect learning, by dotted key. Runs are told apart by these."""
    values = for_tables(settings)
    if values.get("data.rules") == 1 and values.get("data.min_count") is None:  # a later trial of an old sweep
        values["data.min_count"] = 2 if values.get("data.name") == "prose" else 1
    untold = ("resume", "rerun", "data.rules")  # where the rules make a difference, the text's hashes show it
    return {key: value for key, value in values.items() if key not in untold and affects_learning(key)}
