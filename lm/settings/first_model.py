"""Builds the settings for `init_from=`, whose model brings its own shape and tokenizer."""

import dataclasses
from pathlib import Path

from lm.data.splitters import pieces
from lm.model import Architecture
from lm.runs import model_folder
from lm.runs.reading import read_run
from lm.runs.settings import Settings, get_key, set_key
from lm.settings.cells import take_equations
from lm.system.errors import UserError

_ARCHITECTURE = [f"model.{field.name}" for field in dataclasses.fields(Architecture)]
_SHAPE = [key for key in _ARCHITECTURE if key not in ("model.zoneout_h", "model.zoneout_c", "model.cell_equations")]
_IMPLIED = ("model.block", "model.layer_args", "model.head_args")  # a run may have settled its preset's otherwise
_TOKENS = ["data.tokenizer", "data.lowercase"]
# These presets change shape between releases, so naming one beside `init_from=` asks only for its way of training.
_RETUNED_PRESETS = ("auto", "quick", "strong")


def adopt_architecture(settings: Settings, model: Path, given_keys: list[str]) -> None:
    """Gives `settings` the shape and the tokenizer of the model in the folder `model`."""
    description = model_folder.describe(model)
    source = {"model": dataclasses.asdict(description.architecture), "data": dataclasses.asdict(description.data)}
    of_preset = _keys_that_the_preset_asks_for(settings, given_keys, model, description.architecture)
    for key in _SHAPE + _TOKENS:
        old = get_key(source, key)
        new = get_key(settings, key)
        arguments = [name for name in given_keys if name.startswith(f"{key}.")]  # of a layer or a head
        has_other_argument = any(get_key(source, name) != get_key(settings, name) for name in arguments)
        is_given = key in given_keys or has_other_argument
        if old != new and (is_given or key in of_preset):
            cause = "that override" if is_given else f"model={get_key(settings, 'model.name')}, which has that shape"
            raise UserError(f"init_from has {key}={old}, but this run asks for {new}; drop {cause}")
        set_key(settings, key, old)
    if "data.language" not in given_keys and get_key(settings, "data.language") == "en":
        set_key(settings, "data.language", description.data.language)
    if description.data.by_line and "data.context" not in given_keys:
        set_key(settings, "data.context", "line")
    is_mark_open = "data.answer_mark" not in given_keys and get_key(settings, "data.answer_mark") is None
    if is_mark_open and get_key(settings, "data.context") == "line":
        set_key(settings, "data.answer_mark", description.data.answer_mark)
    # The same rules split the text as they did for that model.
    if "data.rules" not in given_keys and _has_same_text(settings, model):
        set_key(settings, "data.rules", description.data.rules)
    take_equations(settings, source)
    _check_same_pieces(get_key(settings, "data.tokenizer_model"), description.vocabulary_hash)


def _has_same_text(settings: Settings, model: Path) -> bool:
    run = model_folder.run_of(model)
    path = get_key(settings, "data.path")
    return run is not None and path is not None and read_run(run).settings.get("data.path") == path


def _keys_that_the_preset_asks_for(
    settings: Settings, given_keys: list[str], model: Path, saved: Architecture
) -> list[str]:
    """Returns the architecture keys in which the saved model must match the preset that the user named."""
    name = get_key(settings, "model.name")
    if "model" not in given_keys or name in _RETUNED_PRESETS:
        return []
    left_open = list(_IMPLIED)
    # `model.parameters` chooses a width that depends on the text.
    if get_key(settings, "model.parameters") is not None:
        left_open.append(f"model.{saved.width_key}")
    if saved.head in saved.own_parts:  # A user's head decides whether it is tied.
        left_open.append("model.tied")
    if isinstance(saved.layer, list) and len(saved.layer) == saved.num_layers:
        left_open.append("model.num_layers")
    run = model_folder.run_of(model)
    if run is not None and (made := read_run(run)).settings.get("model.name") == name:
        left_open += made.results.get("own_keys", [])  # That run used the same preset, and overrode these keys.
    return [key for key in _SHAPE if key not in left_open]


def _check_same_pieces(tokenizer_model: str | None, vocabulary_hash: str) -> None:
    if tokenizer_model is None:
        return
    if pieces.vocabulary_of(pieces.read_model(Path(tokenizer_model))).digest() != vocabulary_hash:
        raise UserError(f"init_from has another vocabulary than data.tokenizer_model={tokenizer_model}; drop that key")
