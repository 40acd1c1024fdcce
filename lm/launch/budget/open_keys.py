"""Tells which keys of a recipe wordlm may choose, and writes its choice as overrides."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from lm.launch.budget import scaling
from lm.runs.settings import preset
from lm.training.config import Config, Recipe

SCALED_PRESET = "quick"


def is_scaled(recipe: Recipe) -> bool:
    """Returns whether the rules of `scaling` hold for the recipe. They were fitted to `quick`'s own layers."""
    return recipe.name == SCALED_PRESET and not recipe.has_blocks and recipe.parameters is None


def open_keys(config: Config) -> set[str]:
    """Returns the `model` keys that may be chosen, because the user has not set them.

    Any other recipe than `quick`'s counts as the user's choice as a whole, so only its length is open.
    """
    model = config.model
    keys = {"epochs"}
    if is_scaled(model):
        scaled = preset(SCALED_PRESET)
        keys = {key for key in scaling.KEYS if getattr(model, key) == scaled[key]}
    if model.schedule == "step":
        keys |= {"flat_epochs", "decay"}
    if model.optimizer != "adamw":  # the rules for these are AdamW's
        keys -= {"lr", "weight_decay"}
    if not model.has_recurrent_matrix:
        keys -= {"weight_drop"}
    if config.init_from is not None:
        keys -= {"hidden_size", "embedding_size"}
    if config.trainer.max_epochs is not None:
        keys -= {"epochs"}
    return {key for key in keys if f"model.{key}" not in config.given_keys}


def with_choices(config: Config, chosen: Mapping[str, Any]) -> Config:
    """Returns the configuration with those of the chosen `model` keys that are open."""
    keys = open_keys(config)
    return replace(config, model=replace(config.model, **{key: chosen[key] for key in chosen.keys() & keys}))


def advice_to_repeat(config: Config) -> str:
    """Returns the line that gives the overrides with which a run of `minutes=` can be repeated."""
    model = config.model
    keys = scaling.KEYS if is_scaled(model) else ("epochs",)
    if model.schedule == "step":
        keys += ("flat_epochs", "decay")
    values = {f"model.{key}": getattr(model, key) for key in keys}
    values |= {f"trainer.{key}": getattr(config.trainer, key) for key in ("limit_train_batches", "precision")}
    overrides = [f"{key}={value}" for key, value in values.items() if value is not None]
    if model.cuts:
        overrides.append(f"'model.cuts={json.dumps(model.cuts, separators=(',', ':'))}'")  # quoted for a shell
    return f"To repeat this run, replace minutes={config.minutes:g} with: {' '.join(overrides)}"
