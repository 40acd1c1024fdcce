"""Reads minimal pairs, and finds whether a model prefers the grammatical sentence of each."""

import functools
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lm.inference.trained import TrainedModel
from lm.system.errors import UserError
from lm.text.files import TextFile
from lm.text.header import NoColumnError
from lm.text.tables import Row, empty_group_error, read_table, text_in

SENTENCE_COLUMNS = (
    ("sentence_good", "sentence_bad"),
    ("good_sentence", "bad_sentence"),
    ("good", "bad"),
)  # the first pair is BLiMP's
_PARADIGM_COLUMNS = ("paradigm", "UID", "phenomenon")
_LABELLED = re.compile(r"(?P<label>True|False|TRUE|FALSE)(\t| +)(?P<sentence>[^\t]+).*")  # as in CLAMS
_PAIRS_AT_ONCE = 2048
_BATCH_SIZE = 128


class Pair(NamedTuple):
    good: str
    bad: str
    paradigm: str


class Outcome(NamedTuple):
    correct: bool
    tie: bool
    unknown: bool  # whether either sentence has an unknown word


def read_pairs(
    file: TextFile, columns: Sequence[tuple[str, str]] = SENTENCE_COLUMNS, is_good_first: bool | None = None
) -> list[Pair]:
    """Reads the minimal pairs in a file.

    In a table, each row is a pair, and `columns` lists the names that the good and bad columns may have. The file is
    instead read as two lines per pair if its lines start with True and False, or if `is_good_first` gives their order.
    """
    lines = list(file.lines())
    if not any(line.strip() for line in lines):
        raise UserError(f"{file.name} is empty; give a file with a good and a bad sentence in each row")
    filled = [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]
    is_labelled = 2 * sum(bool(_LABELLED.fullmatch(line)) for _, line in filled) > len(filled)
    # A table with a column of True and False starts with a header instead.
    is_labelled &= bool(_LABELLED.fullmatch(filled[0][1]))
    if is_good_first is not None and not is_labelled and (file.is_table or "\t" in filled[0][1]):
        raise UserError(f"{file.name} is a table; drop --alternate, and name its columns with --good and --bad")
    if is_labelled or is_good_first is not None:
        return _pairs_of_lines(filled, file.name, None if is_labelled else is_good_first)
    rows, good, bad = _find_sentences(lines, file.name, columns)
    if not rows:
        raise UserError(f"{file.name} has only a header; add a row for each pair")
    return [
        Pair(_sentence(row, good, file.name), _sentence(row, bad, file.name), paradigm)
        for row, paradigm in zip(rows, _paradigms(rows, file.name), strict=True)
    ]


def _pairs_of_lines(lines: list[tuple[int, str]], name: str, is_good_first: bool | None) -> list[Pair]:
    """Pairs up consecutive lines. If `is_good_first` is None, the labels True and False say which is the good one."""
    if len(lines) % 2:
        raise UserError(f"{name} has an odd number of sentences, so one has no partner; give each pair two lines")
    pairs = []
    for (number, first), (_, second) in zip(lines[::2], lines[1::2], strict=True):
        if is_good_first is None:
            matches = filter(None, map(_LABELLED.fullmatch, (first, second)))
            by_label = {match["label"].lower(): match["sentence"] for match in matches}
            if len(by_label) < 2:
                raise UserError(f"{name}, line {number}: this pair lacks a True or a False line; give it one of each")
            good, bad = by_label["true"], by_label["false"]
        else:
            good, bad = (first, second) if is_good_first else (second, first)
        pairs.append(Pair(good, bad, Path(name).stem))
    return pairs


def _find_sentences(lines: list[str], name: str, columns: Sequence[tuple[str, str]]) -> tuple[list[Row], str, str]:
    """Returns the table's rows, and the names of the columns that hold the good and the bad sentence."""
    for good, bad in columns:
        try:
            rows = list(read_table(lines, name, good))
            for row in rows[:1]:
                text_in(row, good, name)
        except NoColumnError as error:
            listed = error.listed
        else:
            return rows, good, bad
    wanted = " or ".join(good for good, _ in columns)
    raise UserError(
        f"{name} has no column {wanted}, only {listed}; name two with --good COLUMN --bad COLUMN "
        "or, if a pair is two lines, add --alternate good-first or bad-first"
    )


def _sentence(row: Row, column: str, name: str) -> str:
    try:
        text = text_in(row, column, name)
    except NoColumnError as error:
        raise UserError(f"{error.place} has no column {column}, only {error.listed}; add or rename one") from None
    if not text.strip():
        raise UserError(f"{name}, line {row.line}: {column} is empty; give each pair both its sentences")
    return text


def _paradigms(rows: list[Row], name: str) -> list[str]:
    """Returns each row's paradigm, from the first paradigm column that has any value, or else the file's name."""
    for column in _PARADIGM_COLUMNS:
        values = [_value_or_none(row, column, name) for row in rows]
        if any(values) and "" in values:
            raise empty_group_error(f"{name}, line {rows[values.index('')].line}", column)
        if any(values):
            return [value or Path(name).stem for value in values]
    return [Path(name).stem] * len(rows)


def _value_or_none(row: Row, column: str, name: str) -> str | None:
    try:
        return " ".join(text_in(row, column, name).split())
    except NoColumnError:
        return None


def _score_alike(trained: TrainedModel, lines: list[list[int]]) -> list[np.ndarray]:
    """Scores lines of ids, each distinct line only once, so that rounding cannot break a tie between equal lines."""
    distinct = list(dict.fromkeys(map(tuple, lines)))
    found = trained.score_ids([list(ids) for ids in distinct], _BATCH_SIZE, entropy=False)
    scores = dict(zip(distinct, found, strict=True))
    return [scores[tuple(ids)].copy() for ids in lines]


def judge(trained: TrainedModel, pairs: Sequence[Pair], spell: bool) -> Iterator[Outcome]:
    for first in range(0, len(pairs), _PAIRS_AT_ONCE):
        sentences = [text for pair in pairs[first : first + _PAIRS_AT_ONCE] for text in (pair.good, pair.bad)]
        scores = trained.score_with(functools.partial(_score_alike, trained), sentences, spell, are_rows=True)
        for good, bad in zip(scores[::2], scores[1::2], strict=True):
            yield Outcome(good.logprob > bad.logprob, good.logprob == bad.logprob, bool(good.oov or bad.oov))
