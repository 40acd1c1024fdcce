"""Builds the settings for `init_from=`, whose model brings its own shape and tokenizer."""

import dataclasses
from pathlib import Path

from lm.data.splitters import pieces
from lm.model import Architecture
from lm.runs import model_folder
from lm.runs.settings import Settings, get_key, set_key
from lm.settings.cells import take_equations
from lm.system.errors import UserError

_ARCHITECTURE = [f"model.{field.name}" for field in dataclasses.fields(Architecture)]
_SHAPE = [key for key in _ARCHITECTURE if key not in ("model.zoneout_h", "model.zoneout_c", "model.cell_equations")]
_IMPLIED = ("model.block", "model.layer_args", "model.head_args")  # a run may have settled its preset's otherwise
_TOKENS = ["data.tokenizer", "data.lowercase"]
# These presets change shape between releases, so naming one beside `init_from=` asks only for its way of training.
_RETUNED_PRESETS = ("auto", "quick", "strong")


def adopt_architecture(settings: Settings, typed: list[str]) -> None:
    """Gives `settings` the shape and tokenizer of the model that init_from names. `typed` has the overrides' keys."""
    description = model_folder.describe(model_folder.locate(settings["init_from"]))
    source = {"model": dataclasses.asdict(description.architecture), "data": dataclasses.asdict(description.data)}
    asked_for = {*typed, *_keys_that_the_preset_asks_for(settings, typed, description.architecture)}
    for key in _SHAPE + _TOKENS:
        old = get_key(source, key)
        new = get_key(settings, key)
        arguments = [name for name in typed if name.startswith(f"{key}.")]  # of a layer or a head
        has_other_argument = any(get_key(source, name) != get_key(settings, name) for name in arguments)
        if old != new and (key in asked_for or has_other_argument):
            raise UserError(f"init_from has {key}={old}, but this run asks for {new}; drop that override")
        set_key(settings, key, old)
    take_equations(settings, source)
    _check_same_pieces(get_key(settings, "data.tokenizer_model"), description.vocabulary_hash)


def _keys_that_the_preset_asks_for(settings: Settings, typed: list[str], saved: Architecture) -> list[str]:
    if "model" not in typed or get_key(settings, "model.name") in _RETUNED_PRESETS:
        return []
    left_open = list(_IMPLIED)
    if get_key(settings, "model.parameters") is not None:  # the width that it chooses depends on the text
        left_open.append(f"model.{saved.width_key}")
    return [key for key in _SHAPE if key not in left_open]


def _check_same_pieces(tokenizer_model: str | None, vocabulary_hash: str) -> None:
    if tokenizer_model is None:
        return
    if pieces.vocabulary_of(pieces.read_model(Path(tokenizer_model))).digest() != vocabulary_hash:
        raise UserError(f"init_from has another vocabulary than data.tokenizer_model={tokenizer_model}; drop that key")
