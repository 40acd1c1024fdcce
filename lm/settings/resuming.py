"""Builds the settings for `resume=`, and refuses the changes that it cannot allow."""

from collections.abc import Sequence
from pathlib import Path

from lm.runs.settings import Settings, flatten, get_key, read_conf, saved_settings, set_key
from lm.settings.arguments import key_of, options_of
from lm.settings.cells import take_equations
from lm.settings.keys import declared_keys
from lm.settings.own_code import COMPONENT_GROUPS, check_no_code_is_named, targets_in
from lm.system.errors import UserError

# The last is an argument of Lightning's that has no field of ours.
_FIXED_ON_RESUME = [*(name for name, key in declared_keys().items() if key.fixed), "trainer.overfit_batches"]
# Groups whose files set a few keys each. In the other groups, a file stands for its whole section.
_PARTIAL_GROUPS = ("trainer", "data")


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
    preset = "quick" if get_key(composed, "model.name") == "auto" else get_key(composed, "model.name")
    if preset == get_key(saved, "model.name"):  # the preset may have been retuned since
        overridden = [key for key in overridden if key != "model"]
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
    settings = overridden_settings(folder, composed, overridden, "resume") | {"rerun": None}
    for key in _FIXED_ON_RESUME:
        old = get_key(saved, key)
        new = get_key(settings, key)
        if old != new:
            raise UserError(
                f"cannot change {key} from {old} to {new} when resuming; start a new run, with init_from= if it fits"
            )
    check_no_code_is_named(folder, settings, composed)
    return settings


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
