"""Applies overrides to a saved run's settings, and refuses those that `resume=` cannot take."""

import copy
from collections.abc import Sequence
from pathlib import Path

from lm.runs import key_table
from lm.runs.settings import Settings, flatten, get_key, key_of, read_conf, saved_settings, set_key, targets_in
from lm.settings.arguments import options_of
from lm.settings.cells import take_equations
from lm.settings.own_code import COMPONENT_GROUPS, check_no_code_is_named
from lm.system.errors import UserError

# Groups whose files set a few keys each. In the other groups, a file stands for its whole section.
_PARTIAL_GROUPS = ("trainer", "data")


def keys_set_by(overrides: Sequence[str]) -> list[str]:
    """Returns the keys that the overrides set. For example, `trainer=bf16` sets only `trainer.precision`."""
    keys: list[str] = []
    for override in overrides:
        key = key_of(override)
        choices = override.partition("=")[2].strip("[]").split(",")
        if key in _PARTIAL_GROUPS and set(choices) <= set(options_of(key)):
            keys += [name for choice in choices for name in flatten(read_conf(f"{key}/{choice}"), f"{key}.")]
        elif not key.startswith("hydra"):
            keys.append(key)
    return keys


def overridden_settings(saved: Settings, composed: Settings, overridden: list[str], asked_by: str) -> Settings:
    """Returns the run's saved settings, with the keys in `overridden` taken from `composed`."""
    if "experiment" in overridden:
        raise UserError(f"experiment= cannot be combined with {asked_by}=; override single keys instead")
    settings = copy.deepcopy(saved)
    for key in sorted(overridden, key=lambda key: key.count(".")):  # groups first, as Hydra does
        value = get_key(composed, key)
        if key in COMPONENT_GROUPS:
            value = _keeping_saved_arguments(value or {}, saved.get(key) or {})
        set_key(settings, key, value)
    if "model.epochs" in overridden and "trainer.max_epochs" not in overridden:
        set_key(settings, "trainer.max_epochs", None)
    if _epochs(settings) != _epochs(saved) and "model.cuts" not in overridden:
        set_key(settings, "model.cuts", [])
    if get_key(settings, "model.cell") == get_key(saved, "model.cell"):
        take_equations(settings, saved)
    else:
        settings["model"].pop("cell_equations", None)
    return settings


def resumed_settings(folder: Path, composed: Settings, overridden: list[str]) -> Settings:
    """Returns the settings with which a run goes on, and refuses the changes that it cannot take."""
    saved = saved_settings(folder)
    if names_own_preset(saved, composed):  # The run keeps its recipe, though the preset may have been retuned.
        overridden = [key for key in overridden if key != "model"]
    settings = overridden_settings(saved, composed, overridden, "resume") | {"rerun": None}
    for key in key_table.keys_that_are("fixed"):
        old = get_key(saved, key)
        new = get_key(settings, key)
        if old != new:
            raise UserError(
                f"cannot change {key} from {old} to {new} when resuming; start a new run, with init_from= if it fits"
            )
    check_no_code_is_named(folder, settings, composed)
    return settings


def names_own_preset(saved: Settings, composed: Settings) -> bool:
    name = get_key(composed, "model.name")
    return bool(("quick" if name == "auto" else name) == get_key(saved, "model.name"))


def _epochs(settings: Settings) -> object:
    return get_key(settings, "trainer.max_epochs") or get_key(settings, "model.epochs")


def _keeping_saved_arguments(chosen: Settings, saved: Settings) -> Settings:
    """Returns the chosen callbacks or loggers, with the saved arguments for any that the run already has.

    An override such as `callbacks=detailed` therefore chooses the callbacks without resetting their arguments.
    """
    kept = dict(chosen)
    for name, component in chosen.items():
        same_class = get_key(saved, f"{name}._target_") == get_key(component, "_target_")
        if same_class and name in saved and targets_in(saved[name]) == targets_in(component):
            kept[name] = saved[name]
    return kept
