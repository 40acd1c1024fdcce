"""Warns of a key that was given, but that the run's other settings leave without effect."""

from collections.abc import Iterable
from typing import Any

from lm.data.config import TASKS
from lm.runs.settings import Settings, flatten, with_defaults
from lm.system.errors import warn


def warn_of(given_keys: Iterable[str], settings: Settings) -> None:
    values = flatten(with_defaults(settings))
    defaults = flatten(with_defaults({}))
    reasons = _unused_data_keys(values) | _unused_model_keys(values)
    for key in given_keys:
        if key in reasons and values[key] != defaults[key]:
            warn(f"{key} does nothing {reasons[key]}")


def _unused_data_keys(values: dict[str, Any]) -> dict[str, str]:
    reasons = {}
    if values.get("init_from") is None:
        reasons["data.grow_vocab"] = "without a model to add words to; give init_from=RUN"
    elif not values.get("data.grow_vocab"):
        for key in ("data.max_vocab", "data.min_count"):
            reasons[key] = "beside init_from=, which brings its own vocabulary; add data.grow_vocab=true"
    if values.get("data.tokenizer") == "sentencepiece":
        for key in ("data.min_count", "data.grow_vocab"):
            reasons[key] = "with sentencepiece, whose pieces are the vocabulary; drop it"
        if values.get("data.tokenizer_model") is not None or values.get("init_from") is not None:
            reasons["data.max_vocab"] = "to a SentencePiece model that is trained already; drop it"
    if values.get("data.name") not in TASKS:
        for key in ("lines", "length", "longer_length", "symbols", "seed"):
            reasons[f"data.{key}"] = f"without a synthetic task; use one of data={', '.join(TASKS)}, or drop it"
    if values.get("data.name") == "parity":
        reasons["data.symbols"] = "with data=parity, whose symbols are bits; drop it"
    if values.get("data.name") == "prose":
        reasons["data.keep_blank_lines"] = "with data=prose, where blank lines only end paragraphs; drop it"
    return reasons


def _unused_model_keys(values: dict[str, Any]) -> dict[str, str]:
    reasons = {}
    schedule = values.get("model.schedule")
    if values.get("model.optimizer") != "adamw":
        reasons["model.beta1"] = reasons["model.beta2"] = "without model.optimizer=adamw; add that, or drop it"
    if schedule != "step":
        reasons["model.flat_epochs"] = "without model.schedule=step; add that, or drop it"
    if schedule not in ("step", "plateau"):
        reasons["model.decay"] = "without model.schedule=step or plateau; add one, or drop it"
    if schedule != "plateau" and values.get("model.average") != "triggered":
        reasons["model.patience"] = (
            "without model.schedule=plateau; to stop early, use callbacks.early_stopping.patience"
        )
    if values.get("model.average") != "exponential":
        reasons["model.average_decay"] = "without model.average=exponential; add that, or drop it"
    layers = values.get("model.layer")
    is_plain = values.get("model.block") == "plain" and layers == "recurrent" and not values.get("model.conv")
    if not values.get("model.mlp") or values.get("model.block") == "none":
        reasons["model.mlp_kind"] = "without an MLP; add model.mlp=2, or drop it"
        if is_plain or values.get("model.block") == "none":
            reasons["model.norm"] = "without residual blocks; add model.block=prenorm, or drop it"
    if "recurrent" not in (layers if isinstance(layers, list) else [layers]):
        for key in ("cell", "zoneout_h", "zoneout_c", "weight_drop", "forget_bias", "recurrent_bias"):
            reasons[f"model.{key}"] = "without a recurrent layer; add one to model.layer, or drop it"
        if values.get("model.embedding_size") is not None:
            reasons["model.hidden_size"] = "without a recurrent layer; the blocks' width is model.embedding_size"
    if values.get("init_from") is not None:
        for key in ("init_range", "embedding_std", "unigram_bias", "forget_bias"):
            reasons[f"model.{key}"] = "beside init_from=, which brings the first weights; drop it"
    return reasons
