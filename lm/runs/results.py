"""Reads a run's results.json, checked and brought up to date."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from annotated_types import Predicate
from pydantic import StrictBool, StrictFloat, TypeAdapter

from lm.data.text_measure import TextMeasure
from lm.runs.figures import further_figures
from lm.runs.migrations import results as migrations
from lm.system.errors import UserError, newer_format
from lm.system.fields import Natural

FORMAT_VERSION = 2

Figure = Annotated[StrictFloat, Predicate(lambda value: not value < 0), "a number of 0 or more"]
Perplexity = Annotated[StrictFloat, Predicate(lambda value: not value <= 0), "a number above 0"]


@dataclass(kw_only=True)
class _Point:
    step: Natural
    seconds: Figure | None
    valid_ppl: Perplexity | None = None
    monitored: StrictFloat | None = None
    tokens: Natural = 0


@dataclass(kw_only=True)
class _Change:
    key: str
    was: Any
    until_step: Natural | None


@dataclass(kw_only=True)
class _Results:
    """Declares what wordlm writes in results.json. Any other key is the user's.

    docs/reference/files.md has their meanings.
    """

    format_version: Natural
    status: Literal["running", "finished", "interrupted", "pruned", "failed"]
    error: str = ""
    diverged: StrictBool = False
    timed_out: StrictBool = False
    steps: Natural = 0
    epochs: Figure = 0
    seconds: Figure = 0
    saved_at: dict[Literal["steps", "epochs"], Figure] = field(default_factory=dict)

    experiment: str | None
    settings: dict[str, Any]
    own_keys: list[str]
    measured: dict[str, str]
    changed_on_resuming: list[_Change] = field(default_factory=list)

    train_ppl: Perplexity | None = None
    train_ppl_is_estimate: StrictBool = False
    valid_ppl: Perplexity | None = None
    test_ppl: Perplexity | None = None
    test_known_ppl: Perplexity | None = None
    valid_accuracy: Figure | None = None
    test_accuracy: Figure | None = None
    monitored: StrictFloat | None = None
    valid_bits_per_byte: Figure | None = None
    test_bits_per_byte: Figure | None = None
    valid_bits_per_character: Figure | None = None
    test_bits_per_character: Figure | None = None
    valid_tokens: Natural | None = None
    test_tokens: Natural | None = None
    kept_first_weights: StrictBool = False
    weights_hash: str = ""
    curve: list[_Point] = field(default_factory=list)
    words_per_sec: Figure | None = None
    peak_mib: Figure | None = None

    parameters: Natural | None = None
    non_embedding_parameters: Natural | None = None
    vocab_size: Natural | None = None
    vocabulary_hash: str = ""
    token_hashes: dict[str, str] = field(default_factory=dict)
    further_hashes: dict[str, str] = field(default_factory=dict)
    answers: dict[str, Natural] = field(default_factory=dict)
    data_hashes: dict[str, str] = field(default_factory=dict)
    measures: dict[str, TextMeasure] = field(default_factory=dict)
    spelling: str = ""
    unknown_rate: dict[str, Figure] = field(default_factory=dict)
    overlap: dict[str, Figure | None] = field(default_factory=dict)

    commands: list[list[str]] = field(default_factory=list)
    origin: str = ""
    backend: str | None = None
    device: str | None = None
    hardware: str = ""
    threads: Natural | None = None
    precision: str = ""
    time_loops: list[Any] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)
    commit: str | None = None


_OUR_KEYS = {each.name for each in fields(_Results)}
_CHECK = TypeAdapter(_Results)
_FIGURES: TypeAdapter[list[float | None]] = TypeAdapter(list[Figure | None])


def read_results(run: Path) -> dict[str, Any]:
    path = run / "results.json"
    try:
        results: dict[str, Any] = json.loads(path.read_bytes())
        version = int(results["format_version"])
        if version == 1:
            results = migrations.first_format(results, run) | {"format_version": FORMAT_VERSION}
        if version > FORMAT_VERSION:
            raise newer_format(path, version, FORMAT_VERSION)
        ours = {key: value for key, value in results.items() if key in _OUR_KEYS}
        further = further_figures(results)
        ours["curve"] = [{key: point[key] for key in point if key not in further} for point in ours.get("curve", [])]
        _CHECK.validate_python(ours, extra="forbid")
        _FIGURES.validate_python([part.get(name) for part in [results, *results.get("curve", [])] for name in further])
        return migrations.with_todays_keys(results)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged; delete it, and resuming the run will write it again") from error


def saved_position(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the `steps` and `epochs` at which the run last saved. A failed run had gone on from there."""
    return dict(results.get("saved_at") or {key: results.get(key, 0) for key in ("steps", "epochs")})


def own_figures(results: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the single values that a user's callback or module has added."""
    ours = _OUR_KEYS.union(further_figures(results))
    return {key: v for key, v in results.items() if key not in ours and isinstance(v, int | float | str)}
