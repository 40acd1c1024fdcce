"""Reads a column of a CSV, TSV or JSON Lines file, as people and spreadsheets save them."""

import contextlib
import csv
import itertools
import json
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from lm.data.reading import clean
from lm.system.errors import UserError

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon"}
_NO_DELIMITER = "\x1f"  # for a table of one column
_HEAD_LINES = 200  # the header is among these
_TITLE_LINES = 10
_GOOD_FIT = 0.5
_LONGEST_CELL = 10_000_000


class NoColumnError(UserError):
    def __init__(self, place: str, column: str, names: Sequence[str]) -> None:
        self.listed = ", ".join(name.strip()[:40] for name in names[:20])
        self.place = place
        self.column = column

    def __str__(self) -> str:
        return f"{self.place} has no column {self.column}; name one of: {self.listed}"


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # by column; all text, unless the file is JSON


class _Header(NamedTuple):
    delimiter: str
    line: int  # on which it ends
    names: list[str]
    fit: float  # the share of the rows after it that are as wide
    quoting: bool
    rival: int | None = None  # another line that could be the header


def read_table(lines: Iterable[str], name: str, column: str, quotes_are_text: bool = False) -> Iterator[Row]:
    """The rows that are not empty. `column` tells the header from a title, and the delimiter from punctuation.

    `quotes_are_text` applies between tabs and in a single column, unless the header is quoted.
    """
    lines = iter(lines)
    head = list(itertools.islice(lines, _HEAD_LINES))
    first = next((line.strip() for line in head if line.strip()), None)
    if first is None:
        return iter(())
    if first.startswith("{") or first.startswith(("[{", "[ {")) or first == "[":
        return _json_rows(itertools.chain(head, lines), name)
    header = _find_header(head, name, column, quotes_are_text)
    return _delimited_rows(itertools.chain(head[header.line :], lines), name, header)


def find_column(names: Iterable[str], column: str, place: str) -> str:
    """The name as the table writes it."""
    names = list(names)
    matches = [column] if column in names else [name for name in names if _plain(name) == _plain(column)]
    if len(matches) > 1:
        raise UserError(f"{place} has the columns {' and '.join(matches)}; name one of them exactly")
    if not matches:
        raise NoColumnError(place, column, names)
    return matches[0]


def text_in(row: Row, column: str, name: str) -> str:
    place = f"{name}, line {row.line}"
    value = row.cells[find_column(row.cells, column, place)]
    if isinstance(value, list | dict):
        raise UserError(f"{place}: {column} holds a {type(value).__name__}, not text; name another column")
    return "" if value is None else str(value)


def _plain(name: str) -> str:
    return " ".join(clean(name).casefold().split())


def _json_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
    for number, line in enumerate(lines, start=1):
        if not line.strip():
            continue
        try:
            cells = json.loads(line)
            if not isinstance(cells, dict):
                raise ValueError("it is another kind of value")
            json.dumps(cells, ensure_ascii=False).encode()  # an escape may stand for half a character
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", None) or getattr(error, "reason", error)
            raise UserError(f"{name}, line {number}: not a JSON object ({cause}); write one object a line") from error
        yield Row(number, cells)


class _Records:
    """Splits lines into cells. `line` is the one on which the last record ended.

    If `lenient`, a line that breaks CSV's rules is taken as written.
    """

    def __init__(self, lines: Iterable[str], delimiter: str, quoting: bool, lenient: bool) -> None:
        self.line = 0
        self._lines = iter(lines)
        self._again: deque[str] = deque()
        self._delimiter = delimiter
        self._quoting = quoting
        self._lenient = lenient
        self._space_after_quote = re.compile(f'(?<=") +(?={delimiter}|$)')

    def __iter__(self) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
        while (line := self._next_line()) is not None:
            self.line += 1
            yield self._quoted_record(line) if self._quoting and '"' in line else line.split(self._delimiter)

    def _next_line(self) -> str | None:
        return self._again.popleft() if self._again else next(self._lines, None)

    def _quoted_record(self, first: str) -> list[str]:
        with contextlib.suppress(csv.Error):
            return self._parse(first)
        try:
            return self._parse(self._space_after_quote.sub("", first))
        except csv.Error:
            if not self._lenient:
                raise
        return first.split(self._delimiter)

    def _parse(self, first: str) -> list[str]:
        """If it fails, the further lines that it took are read again."""
        further: list[str] = []

        def lines() -> Iterator[str]:
            yield f"{first}\n"
            while (line := self._next_line()) is not None:
                further.append(line)
                yield f"{line}\n"

        try:
            cells = next(csv.reader(lines(), delimiter=self._delimiter, strict=True, skipinitialspace=True))
            if self._delimiter == "\t" and further and _are_whole_rows([first, *further], len(cells)):
                raise csv.Error("a quotation runs over several rows")
        except csv.Error:
            self._again.extendleft(reversed(further))
            raise
        self.line += len(further)
        return cells


def _are_whole_rows(lines: Sequence[str], width: int) -> bool:
    """As when dialogue has a sentence in each row, and its quotes are only text."""
    return width > 1 and all(line.count("\t") == width - 1 for line in lines)


def _is_empty(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()


def _head_records(head: list[str], delimiter: str, quoting: bool) -> list[tuple[int, list[str]]]:
    records = _Records(head, delimiter, quoting, lenient=True)  # a title follows no rules
    return [(records.line, cells) for cells in records if not _is_empty(cells)]


def _header_with(head: list[str], delimiter: str, column: str, quoting: bool) -> _Header | None:
    records = _head_records(head, delimiter, quoting)
    candidates = []
    for index, (line, cells) in enumerate(records):
        if _plain(column) in map(_plain, cells):
            fits = [len(later) == len(cells) for _, later in records[index + 1 :]]
            candidates.append(_Header(delimiter, line, cells, sum(fits) / max(len(fits), 1), quoting))
    if not candidates:
        return None
    header = candidates[0]
    for later in candidates[1:]:
        if later.line > header.line + _TITLE_LINES:
            break
        if _is_title(header, later):
            header = later
        elif _could_be_title(header, later, column):
            return header._replace(rival=later.line)
    return header


def _place_of(column: str, header: _Header) -> int:
    return [_plain(name) for name in header.names].index(_plain(column))


def _could_be_title(first: _Header, later: _Header, column: str) -> bool:
    """It is spaced like a sentence, and the next line, which is not, has the column elsewhere."""
    is_spaced, next_is_spaced = (any(name.startswith(" ") for name in header.names) for header in (first, later))
    is_elsewhere = _place_of(column, later) != _place_of(column, first)
    return later.line == first.line + 1 and is_spaced and not next_is_spaced and is_elsewhere


def _is_title(first: _Header, later: _Header) -> bool:
    """Both hold the column's name."""
    if _is_empty(later.names[1:]):
        return False
    is_one_cell = _is_empty(first.names[1:])
    fits_worse = first.fit < _GOOD_FIT and later.fit >= _GOOD_FIT
    return is_one_cell or fits_worse


def _find_header(head: list[str], name: str, column: str, quotes_are_text: bool) -> _Header:
    found = []
    for delimiter in DELIMITERS:
        bare = _header_with(head, delimiter, column, quoting=False) if quotes_are_text and delimiter == "\t" else None
        if header := bare or _header_with(head, delimiter, column, quoting=True):
            found.append(header)
    if not found:
        rows = [cells for delimiter in DELIMITERS for _, cells in _head_records(head, delimiter, quoting=True)[:5]]
        raise NoColumnError(name, column, _likeliest_names(rows))
    wide = sorted((header for header in found if len(header.names) > 1), key=lambda header: (-header.fit, header.line))
    single = [header for header in found if len(header.names) == 1]
    if not wide or (wide[0].fit < _GOOD_FIT and any(header.fit >= _GOOD_FIT for header in single)):
        return single[0]._replace(delimiter=_NO_DELIMITER)
    best, *others = wide
    if others and (best.fit, best.line) == (others[0].fit, others[0].line):
        both = " or ".join(f"{DELIMITERS[header.delimiter]}s" for header in wide[:2])
        raise UserError(f"{name} could be separated by {both}; put the header's names in double quotes")
    if best.rival is not None:
        raise UserError(
            f"{name}: lines {best.line} and {best.rival} both name {column}, so either could be the header; "
            "remove the title, or rename the column"
        )
    return best


def _likeliest_names(rows: list[list[str]]) -> list[str]:
    """For a message: the first of the widest rows whose cells are all short, and none a number."""
    short = [cells for cells in rows if all(len(cell) <= 30 and not cell.isdecimal() for cell in cells)] or rows or [[]]
    return max(short, key=lambda cells: sum(bool(cell.strip()) for cell in cells))


def _delimited_rows(lines: Iterable[str], name: str, header: _Header) -> Iterator[Row]:
    names = [cell.strip() for cell in header.names]
    while not names[-1]:
        names.pop()
    names = [cell or f"column_{number}" for number, cell in enumerate(names, start=1)]
    twice = [cell for cell in names if names.count(cell) > 1]
    if twice:
        raise UserError(f"{name} has two columns named {twice[0]}; rename one")
    lenient = header.delimiter in ("\t", _NO_DELIMITER)  # many programs write these without quoting
    records = _Records(lines, header.delimiter, header.quoting, lenient)
    try:
        for cells in records:
            line = header.line + records.line
            if not _is_empty(cells[len(names) :]):
                raise UserError(
                    f"{name}, line {line}: more cells than the header has names; name each column, "
                    f"and put text that holds a {DELIMITERS.get(header.delimiter, 'separator')} in double quotes"
                )
            if not _is_empty(cells):
                yield Row(line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")))
    except csv.Error as error:
        raise UserError(
            f"{name}, line {header.line + records.line}: a quoted cell does not end where it should ({error}); "
            "put the whole cell in double quotes, and double those within it"
        ) from error
