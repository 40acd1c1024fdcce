"""Reads and writes study.json, which holds what a study's table needs apart from the runs themselves."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from lm.system import atomic
from lm.system.errors import UserError, newer_format

FILE = "study.json"
FORMAT_VERSION = 1
TUNING = "tuning"  # the prefix of `origin` in the results of a study's trial


@dataclass
class Trial:
    folder: str
    status: str
    figure: float | None  # None unless the trial has finished


@dataclass
class Tuned:
    value: Any  # in the best trial
    low: Any = None  # `low` and `high` bound the searched range. They are None for a choice from a list.
    high: Any = None
    is_at_edge: bool = False


@dataclass
class Contestant:
    overrides: list[str]
    tuned: dict[str, Tuned]
    trials: list[Trial]
    runs: list[str]  # the folders of its final runs


@dataclass
class StudyRecord:
    trials: int
    seeds: list[int]
    params: list[str]
    figure: str  # the metric that ranked the trials
    is_minimised: bool
    contestants: list[Contestant]


def write(folder: Path, record: StudyRecord) -> None:
    atomic.write_json(folder / FILE, {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)})


def read(folder: Path) -> StudyRecord | None:
    """Reads the folder's study.json, or returns None if it has none."""
    path = folder / FILE
    if not path.is_file():
        return None
    try:
        saved = json.loads(path.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise newer_format(path, saved["format_version"], FORMAT_VERSION)
        return TypeAdapter(StudyRecord).validate_python(saved)
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{path} is damaged; delete it, and resume={folder} will write it again") from error
