"""Reads a table of words into memory, a list for each column, at the speed of Python's own `csv`."""

import csv
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm.text.header import Header, find_header, is_json, place_of
from lm.text.r_tables import by_csv_rules
from lm.text.tables import Row, column_names, delimited_rows, find_column, head_of, json_rows, value_as_text

ABSENT: Any = object()  # in the place of a key that a line of JSON lacks
_ROWS_AT_ONCE = 512
_QUOTED_CELL = re.compile(r'"((?:[^"]|"")*)"')


@dataclass(frozen=True)
class WholeTable:
    name: str
    columns: dict[str, list[Any]]  # all text, unless `is_json`
    lines: Sequence[int]  # each row's line number in the file
    is_json: bool = False

    def texts(self, column: str) -> list[str]:
        """Returns a column's cells as text. Its name may be given in any letter case."""
        name = find_column(self.columns, column, self.name)
        if not self.is_json:
            return self.columns[name]
        cells = zip(self.lines, self.columns[name], strict=True)
        return [value_as_text(None if cell is ABSENT else cell, column, f"{self.name}, line {n}") for n, cell in cells]


def read_whole_table(lines: list[str], name: str, column: str) -> WholeTable:
    """Reads a table as `read_table` does, but into a list for each column.

    In a tab-separated table or a single column, quotes are text unless a spreadsheet has added them.
    """
    head = head_of(lines)
    if is_json(head) or not "".join(head).strip():
        rows = list(json_rows(lines, name))
        for row in rows:
            find_column(row.cells, column, f"{name}, line {row.line}")
        return _from_rows(rows, name, is_json=True)
    lines = list(by_csv_rules(head, lines, column))
    header = find_header(head_of(lines), name, column, quotes_are_text=True)
    body = lines[header.line :]
    if not header.quoting and _has_spreadsheet_quotes(body, header.delimiter, place_of(column, header)):
        header = header._replace(quoting=True)
    return _if_regular(body, name, header) or _from_rows(list(delimited_rows(body, name, header)), name, is_json=False)


def _has_spreadsheet_quotes(lines: list[str], delimiter: str, word_place: int) -> bool:
    """Returns whether every quote is a spreadsheet's: around a whole cell, and around just the words that need it."""
    quoted_rows = [line.split(delimiter) for line in lines if '"' in line]
    if not quoted_rows or any('"' in cell and not _QUOTED_CELL.fullmatch(cell) for row in quoted_rows for cell in row):
        return False
    insides = {word[1:-1] for row in quoted_rows for word in row[word_place : word_place + 1] if '"' in word}
    if not all(set(inside) & set('",;') for inside in insides):
        return False
    if not any("," in inside and '"' not in inside for inside in insides):
        return True
    words = (word for line in lines if "," in line for word in line.split(delimiter)[word_place : word_place + 1])
    return all('"' in word for word in words if "," in word)  # a program that quotes one comma quotes them all


def _if_regular(lines: list[str], name: str, header: Header) -> WholeTable | None:
    """Reads the table quickly if it is regular, as most are, and otherwise returns None.

    In a regular table, each line is one row of the header's width that keeps CSV's rules.
    """
    names = column_names(header, name)
    while lines and not lines[-1].strip():
        lines.pop()
    quoting: Any = csv.QUOTE_MINIMAL if header.quoting else csv.QUOTE_NONE
    reader = csv.reader(lines, delimiter=header.delimiter, quoting=quoting, strict=True)
    columns: list[list[str]] = [[] for _ in names]
    shared: dict[str, str] = {}  # equal cells become one object, which saves most of the memory
    try:
        while rows := list(itertools.islice(reader, _ROWS_AT_ONCE)):
            if set(map(len, rows)) != {len(names)}:
                return None
            for column, cells in zip(columns, zip(*rows, strict=True), strict=True):
                column += map(shared.setdefault, cells, cells)
    except csv.Error:
        return None
    may_have_empty_rows = all(not all(map(str.strip, column)) for column in columns)
    has_space_before_quote = header.quoting and any(f'{header.delimiter} "' in line for line in lines)
    if len(columns[0]) != len(lines) or may_have_empty_rows or has_space_before_quote:
        return None
    return WholeTable(
        name, dict(zip(names, columns, strict=True)), range(header.line + 1, header.line + 1 + len(lines))
    )


def _from_rows(rows: list[Row], name: str, is_json: bool) -> WholeTable:
    names = dict.fromkeys(key for row in rows for key in row.cells)
    columns = {key: [row.cells.get(key, ABSENT) for row in rows] for key in names}
    return WholeTable(name, columns, [row.line for row in rows], is_json)
