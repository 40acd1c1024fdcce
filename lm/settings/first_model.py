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


def adopt_architecture(settings: Settings, overridden: list[str]) -> None:
    """Gives `settings` the shape and tokenizer of the model that init_from names."""
    description = dataclasses.asdict(model_folder.describe(model_folder.locate(settings["init_from"])))
    asks_for_a_shape = "model" in overridden and get_key(settings, "model.name") not in _RETUNED_PRESETS
    source = {"model": description["architecture"], "data": description["data"]}
    for key in _SHAPE + _TOKENS:
        old = get_key(source, key)
        new = get_key(settings, key)
        is_typed = key in overridden
        if key.endswith("_args"):  # only those that are typed count
            is_typed |= any(
                get_key(source, name) != get_key(settings, name) for name in overridden if name.startswith(key)
            )
        is_asked_for = is_typed or (key in _SHAPE and key not in _IMPLIED and asks_for_a_shape)
        if old != new and is_asked_for:
            raise UserError(f"init_from has {key}={old}, but this run asks for {new}; drop that override")
        set_key(settings, key, old)
    take_equations(settings, source)
    _check_same_pieces(get_key(settings, "data.tokenizer_model"), description["vocabulary_hash"])


def _check_same_pieces(tokenizer_model: str | None, vocabulary_hash: str) -> None:
    if tokenizer_model is None:
        return
    if pieces.vocabulary_of(pieces.read_model(Path(tokenizer_model))).digest() != vocabulary_hash:
        raise UserError(f"init_from has another vocabulary than data.tokenizer_model={tokenizer_model}; drop that key")
