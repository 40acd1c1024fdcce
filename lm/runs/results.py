"""Reads a run's results.json."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.system.errors import UserError, newer_format

FORMAT_VERSION = 1  # of the run folder as a whole
LOCK = ".lock"
_WORST_TIMES_A_GUESS = 10
_OUR_VALUES = {
    *("format_version", "status", "error", "diverged", "origin", "commit", "steps", "epochs", "seconds"),
    *("backend", "device", "hardware", "threads", "precision", "words_per_sec", "peak_mib", "parameters"),
    *("train_ppl", "train_ppl_is_estimate", "valid_ppl", "test_ppl", "test_known_ppl", "valid_tokens", "test_tokens"),
    *("valid_bits_per_byte", "test_bits_per_byte", "valid_bits_per_character", "test_bits_per_character"),
    *("vocab_size", "vocabulary_hash", "spelling"),
}
# What loggers get of results.json. HParams opens on the first five tags, and there "Run-" sorts before "Run/".
FIGURE_TAGS = (
    "Run-result/valid_bits_per_byte",
    "Run-result/valid_ppl",
    "Run-result/words_per_sec",
    "Run-test/test_bits_per_byte",
    "Run-test/test_ppl",
    "Run-total/epochs",
    "Run-total/seconds",
    "Run-total/steps",
)


def read_results(run: Path) -> dict[str, Any]:
    path = run / "results.json"
    try:
        results: dict[str, Any] = json.loads(path.read_bytes())
        version = int(results["format_version"])
        if "status" not in results:
            raise KeyError("status")
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged; delete it, and resuming the run will write it again") from error
    if version > FORMAT_VERSION:
        raise newer_format(path, version, FORMAT_VERSION)
    return results


def is_blown_up(perplexity: float | None, vocab_size: int | None) -> bool:
    """Returns whether a perplexity is over ten times that of a blind guess, or is not a number."""
    limit = _WORST_TIMES_A_GUESS * vocab_size if vocab_size else sys.float_info.max
    return perplexity is not None and not perplexity <= limit


def has_diverged(results: Mapping[str, Any]) -> bool:
    """Returns whether the run diverged. wordlm 0.2 let such a run finish, as long as its figures were finite."""
    return bool(results.get("diverged")) or is_blown_up(results.get("valid_ppl"), results.get("vocab_size"))


def shown_status(results: Mapping[str, Any]) -> str:
    return "diverged" if has_diverged(results) and results["status"] != "running" else str(results["status"])


def saved_position(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `steps` and `epochs` at which the run last saved. A failed run had gone on from there."""
    return dict(results.get("saved_at") or {key: results.get(key, 0) for key in ("steps", "epochs")})


def own_figures(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the single values that a user's callback or module has added."""
    return {key: v for key, v in results.items() if key not in _OUR_VALUES and isinstance(v, int | float | str)}


def tagged_figures(results: Mapping[str, Any]) -> dict[str, float]:
    """Returns the figures for a logger. A run that diverged has none of quality, since its model is of no use."""
    tags = [tag for tag in FIGURE_TAGS if not (has_diverged(results) and tag.endswith(("_ppl", "_byte")))]
    figures = {tag: results.get(tag.partition("/")[2]) for tag in tags}
    return {tag: value for tag, value in figures.items() if value is not None}
