"""Finds a table's header and its delimiter, by the name of a column that it must have."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lm.system.errors import UserError
from lm.text.reading import clean
from lm.text.records import Records, is_empty

DELIMITERS = {"\t": "tab", ",": "comma", ";": "semicolon"}
NO_DELIMITER = "\x1f"  # for a table of one column
_TITLE_LINES = 10
_GOOD_FIT = 0.5


def listed(names: Sequence[str]) -> str:
    return ", ".join(name.strip()[:40] for name in names[:20])


def is_json(head: Sequence[str]) -> bool:
    first = next((line.strip() for line in head if line.strip()), "")
    return first.startswith(("{", "[{", "[ {")) or first == "["


class NoColumnError(UserError):
    def __init__(self, place: str, column: str, names: Sequence[str]) -> None:
        self.listed = listed(names)
        self.place = place
        self.column = column

    def __str__(self) -> str:
        return f"{self.place} has no column {self.column}; name one of: {self.listed}"


class Header(NamedTuple):
    delimiter: str
    line: int  # the line on which the header ends
    names: list[str]
    fit: float  # the share of the rows after it that are as wide
    quoting: bool
    rival: int | None = None  # another line that could be the header


def plain_name(name: str) -> str:
    return " ".join(clean(name).casefold().split())


def _head_records(head: list[str], delimiter: str, quoting: bool) -> list[tuple[int, list[str]]]:
    records = Records(head, delimiter, quoting, lenient=True)  # a title follows no rules
    return [(records.line, cells) for cells in records if not is_empty(cells)]


def _header_with(head: list[str], delimiter: str, column: str, quoting: bool) -> Header | None:
    records = _head_records(head, delimiter, quoting)
    candidates = []
    for index, (line, cells) in enumerate(records):
        if plain_name(column) in map(plain_name, cells):
            fits = [len(later) == len(cells) for _, later in records[index + 1 :]]
            candidates.append(Header(delimiter, line, cells, sum(fits) / max(len(fits), 1), quoting))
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


def place_of(column: str, header: Header) -> int:
    return [plain_name(name) for name in header.names].index(plain_name(column))


def _could_be_title(first: Header, later: Header, column: str) -> bool:
    """Returns whether `first` may be a title, and `later` the real header.

    That is so if `first` is spaced like a sentence, and `later` is the next line, is not so spaced, and has the column
    in another place.
    """
    is_spaced, next_is_spaced = (any(name.startswith(" ") for name in header.names) for header in (first, later))
    is_elsewhere = place_of(column, later) != place_of(column, first)
    return later.line == first.line + 1 and is_spaced and not next_is_spaced and is_elsewhere


def _is_title(first: Header, later: Header) -> bool:
    """Returns whether `first` is a title above the real header `later`. Both lines hold the column's name."""
    if is_empty(later.names[1:]):
        return False
    is_one_cell = is_empty(first.names[1:])
    fits_worse = first.fit < _GOOD_FIT and later.fit >= _GOOD_FIT
    return is_one_cell or fits_worse


def find_header(head: list[str], name: str, column: str, quotes_are_text: bool) -> Header:
    found = []
    for delimiter in DELIMITERS:
        bare = _header_with(head, delimiter, column, quoting=False) if quotes_are_text and delimiter == "\t" else None
        if header := bare or _header_with(head, delimiter, column, quoting=True):
            found.append(header)
    if not found:
        raise NoColumnError(name, column, likeliest_names(head))
    wide = sorted((header for header in found if len(header.names) > 1), key=lambda header: (-header.fit, header.line))
    single = [header for header in found if len(header.names) == 1]
    if not wide or (wide[0].fit < _GOOD_FIT and any(header.fit >= _GOOD_FIT for header in single)):
        return single[0]._replace(delimiter=NO_DELIMITER)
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


def likeliest_names(head: list[str]) -> list[str]:
    """Guesses a table's column names, for a message.

    They are JSON's keys, or the first of the widest rows whose cells are all short and none a number.
    """
    if is_json(head):
        return list(dict.fromkeys(re.findall(r'"([^"\\]+)"\s*:', "".join(head))))
    rows = [cells for delimiter in DELIMITERS for _, cells in _head_records(head, delimiter, quoting=True)[:5]]
    short = [cells for cells in rows if all(len(cell) <= 30 and not cell.isdecimal() for cell in cells)] or rows or [[]]
    return max(short, key=lambda cells: sum(bool(cell.strip()) for cell in cells))
