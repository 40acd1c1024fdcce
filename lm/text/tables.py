"""Reads a column of a CSV, TSV or JSON Lines file, as people and spreadsheets save them."""

import csv
import itertools
import json
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lm.system.errors import UserError
from lm.text.header import DELIMITERS, NO_DELIMITER, Header, NoColumnError, find_header, is_json, plain_name
from lm.text.r_tables import by_csv_rules
from lm.text.records import Records, is_empty

_HEAD_LINES = 200  # the header is among these


class Row(NamedTuple):
    line: int
    cells: dict[str, Any]  # by column; all text, unless the file is JSON


def head_of(lines: Iterable[str]) -> list[str]:
    return list(itertools.islice(lines, _HEAD_LINES))


def read_table(lines: Iterable[str], name: str, column: str) -> Iterator[Row]:
    """Returns the table's rows that are not empty.

    The name `column` is used to tell the header from a title, and the delimiter from punctuation.
    """
    lines = iter(lines)
    head = head_of(lines)
    if not "".join(head).strip():
        return iter(())
    if is_json(head):
        return json_rows(itertools.chain(head, lines), name)
    lines = iter(by_csv_rules(head, itertools.chain(head, lines), column))
    head = head_of(lines)
    header = find_header(head, name, column, quotes_are_text=False)
    return delimited_rows(itertools.chain(head[header.line :], lines), name, header)


def find_column(names: Iterable[str], column: str, place: str) -> str:
    """Returns the name of `column` as the table writes it, which may differ in case and spacing."""
    names = list(names)
    matches = [column] if column in names else [name for name in names if plain_name(name) == plain_name(column)]
    if len(matches) > 1:
        raise UserError(f"{place} has the columns {' and '.join(matches)}; name one of them exactly")
    if not matches:
        raise NoColumnError(place, column, names)
    return matches[0]


def text_in(row: Row, column: str, name: str) -> str:
    place = f"{name}, line {row.line}"
    return value_as_text(row.cells[find_column(row.cells, column, place)], column, place)


def empty_group_error(place: str, column: str) -> UserError:
    return UserError(
        f"{place}: {column} is empty, so the row may belong to the one above or to none; "
        "unmerge the cells, and give every row its value"
    )


def value_as_text(value: object, column: str, place: str) -> str:
    if isinstance(value, list | dict):
        raise UserError(f"{place}: {column} holds a {type(value).__name__}, not text; name another column")
    return "" if value is None else str(value)


def json_rows(lines: Iterable[str], name: str) -> Iterator[Row]:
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


def column_names(header: Header, name: str) -> list[str]:
    names = [cell.strip() for cell in header.names]
    while not names[-1]:
        names.pop()
    names = [cell or f"column_{number}" for number, cell in enumerate(names, start=1)]
    twice = [cell for cell in names if names.count(cell) > 1]
    if twice:
        raise UserError(f"{name} has two columns named {twice[0]}; rename one")
    return names


def delimited_rows(lines: Iterable[str], name: str, header: Header) -> Iterator[Row]:
    names = column_names(header, name)
    separator = DELIMITERS.get(header.delimiter, "separator")
    lenient = header.delimiter in ("\t", NO_DELIMITER)  # many programs write these without quoting
    records = Records(lines, header.delimiter, header.quoting, lenient)
    try:
        for cells in records:
            line = header.line + records.line
            if not is_empty(cells[len(names) :]):
                raise UserError(
                    f"{name}, line {line}: more cells than the header has names; name each column "
                    f"(in R, save with col.names=NA), and put text that holds a {separator} in double quotes"
                )
            if not is_empty(cells):
                yield Row(line, dict(itertools.zip_longest(names, cells[: len(names)], fillvalue="")))
    except csv.Error as error:
        raise UserError(
            f"{name}, line {header.line + records.line}: a quoted cell does not end where it should ({error}); "
            "put the whole cell in double quotes, and double those within it"
        ) from error
