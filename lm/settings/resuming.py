"""Builds the settings for `resume=` and `init_from=`, and refuses the changes that each cannot allow."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm.data.splitters import pieces
from lm.model import Architecture
from lm.runs import model_folder
from lm.runs.settings import Settings, flatten, read_conf, saved_settings
from lm.settings.arguments import key_of, options_of
from lm.settings.keys import declared_keys
from lm.system.errors import UserError
from lm.training.optim.building import imports_other_code

_EQUATIONS = "model.cell_equations"  # always the saved ones: no override sets them
_ARCHITECTURE = [f"model.{field.name}" for field in dataclasses.fields(Architecture)]
_SHAPE = [key for key in _ARCHITECTURE if key not in ("model.zoneout_h", "model.zoneout_c", _EQUATIONS)]
_IMPLIED = ("model.block", "model.layer_args", "model.head_args")  # a run may have settled its preset's otherwise
_TOKENS = ["data.tokenizer", "data.lowercase"]
# The last is an argument of Lightning's that has no field of ours.
_FIXED_ON_RESUME = [*(name for name, key in declared_keys().items() if key.fixed), "trainer.overfit_batches"]
# These presets change shape between releases, so naming one beside `init_from=` asks only for its way of training.
_RETUNED_PRESETS = ("auto", "quick", "strong")
# Groups whose files set a few keys each. In the other groups, a file stands for its whole section.
_PARTIAL_GROUPS = ("trainer", "data")
# Groups that name objects by `_target_`.
_COMPONENT_GROUPS = ("callbacks", "logger")


def keys_set_by(overrides: Sequence[str]) -> list[str]:
    """Returns the keys that the overrides set. For example, `trainer=bf16` sets only `trainer.precision`."""
    keys: list[str] = []
    for override in overrides:
        key = key_of(override)
        choice = override.partition("=")[2]
        if key in _PARTIAL_GROUPS and choice in options_of(key):
            keys += flatten(read_conf(f"{key}/{choice}"), f"{key}.")
        elif not key.startswith("hydra"):
            keys.append(key)
    return keys


def overridden_settings(folder: Path, composed: Settings, overridden: list[str], asked_by: str) -> Settings:
    """Returns the run's saved settings, with the keys in `overridden` taken from `composed`."""
    if "experiment" in overridden:
        raise UserError(f"experiment= cannot be combined with {asked_by}=; override single keys instead")
    saved = saved_settings(folder)
    settings = saved_settings(folder)
    preset = "quick" if _get(composed, "model.name") == "auto" else _get(composed, "model.name")
    if preset == _get(saved, "model.name"):  # the preset may have been retuned since
        overridden = [key for key in overridden if key != "model"]
    for key in sorted(overridden, key=lambda key: key.count(".")):  # groups first, as Hydra does
        value = _get(composed, key)
        if key in _COMPONENT_GROUPS:
            value = _keeping_saved_arguments(value or {}, saved.get(key) or {})
        _set(settings, key, value)
    if "model.epochs" in overridden and "trainer.max_epochs" not in overridden:
        _set(settings, "trainer.max_epochs", None)
    if _epochs(settings) != _epochs(saved) and "model.cuts" not in overridden:
        _set(settings, "model.cuts", [])
    if _get(settings, "model.cell") == _get(saved, "model.cell"):
        _take_equations(settings, saved)
    else:
        settings["model"].pop("cell_equations", None)
    return settings


def resumed_settings(folder: Path, composed: Settings, overridden: list[str]) -> Settings:
    """Returns the settings with which a run goes on, and refuses the changes that it cannot take."""
    saved = saved_settings(folder)
    settings = overridden_settings(folder, composed, overridden, "resume") | {"rerun": None}
    for key in _FIXED_ON_RESUME:
        old = _get(saved, key)
        new = _get(settings, key)
        if old != new:
            raise UserError(
                f"cannot change {key} from {old} to {new} when resuming; start a new run, with init_from= if it fits"
            )
    check_no_code_is_named(folder, settings, composed)
    return settings


def _epochs(settings: Settings) -> object:
    return _get(settings, "trainer.max_epochs") or _get(settings, "model.epochs")


def _keeping_saved_arguments(chosen: Settings, saved: Settings) -> Settings:
    """Returns the chosen callbacks or loggers, with the saved arguments for any that the run already has.

    An override such as `callbacks=detailed` therefore chooses the callbacks without resetting their arguments.
    """
    kept = dict(chosen)
    for name, component in chosen.items():
        same_class = _get(saved, f"{name}._target_") == _get(component, "_target_")
        if same_class and name in saved and targets_in(saved[name]) == targets_in(component):
            kept[name] = saved[name]
    return kept


def check_no_code_is_named(folder: Path, settings: Settings, composed: Settings) -> None:
    """Refuses saved settings that name outside code, unless the user has named that code again.

    A run folder is data: it may choose among our own parts and torch's optimizers, but not name other code.
    """
    optimizer = _get(settings, "model.optimizer")
    if imports_other_code(str(optimizer)) and optimizer != _get(composed, "model.optimizer"):
        raise UserError(f"{folder} uses an optimizer from outside torch; give model.optimizer={optimizer} again")
    for group in _COMPONENT_GROUPS:
        components = settings.get(group)
        if not isinstance(components, dict):
            continue
        if "${" in repr(components):  # Hydra would resolve it, and a resolver can build objects
            raise UserError(f"{folder / 'config.yaml'} has an interpolation in its {group} section; remove it")
        ours = targets_in([read_conf(f"{group}/{option}") for option in options_of(group)])
        for name, component in components.items():
            allowed = ours + targets_in(_get(composed, f"{group}.{name}"))
            if any(target not in allowed for target in targets_in(component)):
                raise UserError(
                    f"{folder} uses {group}.{name}, which is from outside wordlm; "
                    f"give its overrides again, or drop it with +{group}.{name}=null"
                )


def adopt_architecture(settings: Settings, overridden: list[str]) -> None:
    """Gives `settings` the shape and tokenizer of the model that init_from names."""
    description = dataclasses.asdict(model_folder.describe(model_folder.locate(settings["init_from"])))
    asks_for_a_shape = "model" in overridden and _get(settings, "model.name") not in _RETUNED_PRESETS
    source = {"model": description["architecture"], "data": description["data"]}
    for key in _SHAPE + _TOKENS:
        old = _get(source, key)
        new = _get(settings, key)
        is_typed = key in overridden
        if key.endswith("_args"):  # only those that are typed count
            is_typed |= any(_get(source, name) != _get(settings, name) for name in overridden if name.startswith(key))
        is_asked_for = is_typed or (key in _SHAPE and key not in _IMPLIED and asks_for_a_shape)
        if old != new and is_asked_for:
            raise UserError(f"init_from has {key}={old}, but this run asks for {new}; drop that override")
        _set(settings, key, old)
    _take_equations(settings, source)
    _check_same_pieces(_get(settings, "data.tokenizer_model"), description["vocabulary_hash"])


def _check_same_pieces(tokenizer_model: str | None, vocabulary_hash: str) -> None:
    if tokenizer_model is None:
        return
    if pieces.vocabulary_of(pieces.read_model(Path(tokenizer_model))).digest() != vocabulary_hash:
        raise UserError(f"init_from has another vocabulary than data.tokenizer_model={tokenizer_model}; drop that key")


def _take_equations(settings: Settings, source: Settings) -> None:
    equations = _get(source, _EQUATIONS)
    if equations != _get(settings, _EQUATIONS):
        _set(settings, _EQUATIONS, equations)


def _get(settings: Any, key: str) -> Any:
    for part in key.split("."):
        settings = settings.get(part) if isinstance(settings, dict) else None
    return settings


def _set(settings: Settings, key: str, value: Any) -> None:
    *sections, name = key.split(".")
    for section in sections:
        if not isinstance(settings.get(section), dict):
            settings[section] = {}
        settings = settings[section]
    settings[name] = value


def targets_in(value: Any) -> list[Any]:
    """Returns every `_target_` within `value`, at any depth."""
    if isinstance(value, dict):
        own = [value["_target_"]] if "_target_" in value else []
        return own + targets_in(list(value.values()))
    if isinstance(value, list):
        return [target for item in value for target in targets_in(item)]
    return []
