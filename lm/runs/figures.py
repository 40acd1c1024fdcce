"""Chooses which of a run's metrics are shown, and under which tags."""

import sys
from collections.abc import Mapping
from typing import Any

from lm.runs.monitor import MONITORED, Monitor

_WORST_TIMES_A_GUESS = 10
# These tags carry the metrics of results.json to the loggers. TensorBoard's HParams tab shows the first five tags by
# default, and it sorts "Run-" before "Run/".
FIGURE_TAG_START = "Run-"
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


def is_blown_up(perplexity: float | None, vocab_size: int | None) -> bool:
    """Returns whether a perplexity is NaN, or over ten times that of a uniform guess."""
    limit = _WORST_TIMES_A_GUESS * vocab_size if vocab_size else sys.float_info.max
    return perplexity is not None and not perplexity <= limit


def shown_status(results: Mapping[str, Any]) -> str:
    return "diverged" if results.get("diverged") else str(results["status"])


def further_figures(results: Mapping[str, Any]) -> list[str]:
    """Returns the names of the run's accuracies, and of its figures on further texts."""
    names = ["valid_accuracy", "test_accuracy"] if results.get("answers") else []
    kinds = ("accuracy", "ppl") if results.get("answers") else ("ppl",)
    return names + [f"{text}_{kind}" for text in results.get("further_hashes", {}) for kind in kinds]


def tagged_figures(results: Mapping[str, Any]) -> dict[str, float]:
    """Returns the metrics for a logger, by tag. For a diverged run, those that measure quality are left out."""
    added = further_figures(results) + ([] if Monitor.of(results.get("settings", {})).is_default else [MONITORED])
    tags = [*FIGURE_TAGS, *(f"Run-{'test' if name == 'test_accuracy' else 'result'}/{name}" for name in added)]
    if results.get("diverged"):
        tags = [tag for tag in FIGURE_TAGS if not tag.endswith(("_ppl", "_byte"))]
    figures = {tag: results.get(tag.partition("/")[2]) for tag in tags}
    return {tag: value for tag, value in figures.items() if value is not None}


def size_of(results: Mapping[str, Any], split: str) -> int | None:
    """Returns how many of a held-out split's tokens count, if the run has recorded that."""
    size: int | None = results.get("answers", {}).get(split) or results.get("measures", {}).get(split, {}).get("tokens")
    return size


def part_read(results: Mapping[str, Any], split: str) -> str | None:
    """Describes how much of a held-out split the run has read. Returns None if all of it, or if unknown."""
    read = results.get(f"{split}_tokens")
    whole = size_of(results, split)
    return None if read is None or whole in (None, read) else f"only {read:,} of {whole:,} tokens"
