"""Settings for `resume=` and `init_from=`, and the changes that each refuses."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from lm.launch.arguments import conf_folder
from lm.model import Architecture
from lm.runs import model_folder
from lm.system.errors import UserError

Settings = dict[str, Any]

_SHAPE = [f"model.{f.name}" for f in dataclasses.fields(Architecture) if not f.name.startswith("zoneout")]
_TOKENS = ["data.tokenizer", "data.lowercase"]
# These decide the optimizer's state or the position in the text.
_FIXED_ON_RESUME = [
    *_SHAPE,
    *_TOKENS,
    *(f"model.{key}" for key in ("recurrent_bias", "optimizer", "average", "batch_size", "bptt", "vary_bptt")),
    *(f"data.{key}" for key in ("name", "keep_blank_lines", "max_vocab", "min_count")),
    "trainer.limit_train_batches",
    "seed",
    "init_from",
]


def _get(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def _set(settings: Settings, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        settings = settings.setdefault(section, {})
    settings[name] = value


def saved_settings(folder: Path) -> Settings:
    path = folder / "config.yaml"
    try:
        saved = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        saved = None
    if not isinstance(saved, dict):
        raise UserError(f"{path} is damaged; restore it, or start anew with init_from={folder}")
    return saved


def resumed_settings(folder: Path, composed: Settings, overridden: list[str]) -> Settings:
    """The run's saved settings, with the keys in `overridden` taken from `composed`."""
    if "experiment" in overridden:
        raise UserError("experiment= cannot be combined with resume=; override single keys instead")
    saved, settings = saved_settings(folder), saved_settings(folder)
    # Groups first, as Hydra does.
    for key in sorted(overridden, key=lambda key: key.count(".")):
        _set(settings, key, _get(composed, key))
    for key in _FIXED_ON_RESUME:
        if (old := _get(saved, key)) != (new := _get(settings, key)):
            raise UserError(
                f"cannot change {key} from {old} to {new} when resuming; start a new run, with init_from= if it fits"
            )
    if "model.epochs" in overridden and "trainer.max_epochs" not in overridden:
        _set(settings, "trainer.max_epochs", None)
    if "${" in repr(settings.get("callbacks")):  # Hydra would resolve it, and a resolver can build objects
        raise UserError(f"{folder / 'config.yaml'} has an interpolation among its callbacks; remove it")
    # A run folder is data: it may choose among our callbacks, but not name other code to run.
    for name, callback in settings.get("callbacks", {}).items():
        asked = _targets(_get(composed, f"callbacks.{name}"))
        if any(target not in asked and not _is_our_callback(target) for target in _targets(callback)):
            raise UserError(
                f"{folder} uses a callback from outside wordlm, {name}; give the same callbacks= override again"
            )
    return settings


def _targets(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [v for k, v in value.items() if k == "_target_"] + _targets(list(value.values()))
    return [target for item in value for target in _targets(item)] if isinstance(value, list) else []


def _is_our_callback(target: Any) -> bool:
    shipped = [yaml.safe_load(path.read_bytes()) for path in (conf_folder() / "callbacks").glob("*.yaml")]
    return target in _targets(shipped)


def adopt_architecture(settings: Settings, overridden: list[str]) -> None:
    """Gives `settings` the shape and tokenizer of the model that init_from names."""
    description = dataclasses.asdict(model_folder.describe(model_folder.locate(settings["init_from"])))
    source = {"model": description["architecture"], "data": description["data"]}
    for key in _SHAPE + _TOKENS:
        old, new = _get(source, key), _get(settings, key)
        if old != new and (key in overridden or (key in _SHAPE and "model" in overridden)):
            raise UserError(f"init_from has {key}={old}, but this run asks for {new}; drop that override")
        _set(settings, key, old)
