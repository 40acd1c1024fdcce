"""Reads a run's results.json."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lm.system.errors import UserError, newer_format

FORMAT_VERSION = 1  # of the run folder as a whole
LOCK = ".lock"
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


def tagged_figures(results: Mapping[str, Any]) -> dict[str, float]:
    figures = {tag: results.get(tag.partition("/")[2]) for tag in FIGURE_TAGS}
    return {tag: value for tag, value in figures.items() if value is not None}
