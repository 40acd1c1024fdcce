"""Prints a command's rows, as TSV or JSON Lines, each after the fields that came with its text."""

import itertools
import json
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lm.system.errors import UserError
from lm.text.printing import spreadsheet_text
from lm.text.whole_table import ABSENT, WholeTable

_ROWS_AT_ONCE = 4096
_MAY_CHANGE = re.compile(r'["\s]|\0[=+@-]')  # finds what `_cell` may alter, in cells that each follow a NUL


class RowWriter:
    def __init__(self, columns: Sequence[str], as_json: bool, header: bool, spreadsheet: bool) -> None:
        self._columns = list(columns)
        self._as_json = as_json
        self._wants_header = header and not as_json
        self._spreadsheet = spreadsheet
        self.lead: Mapping[str, int] = {}  # columns of ours that come before the input's fields
        self._field_names: list[str] | None = None

    def start(self, field_names: Sequence[str] = ()) -> None:
        """Fixes the names of the input's fields, and prints the header if one is wanted. Later calls do nothing."""
        if self._field_names is not None:
            return
        self._field_names = list(field_names)
        if self._wants_header:
            renamed = _unlike(field_names, [*self.lead, *self._columns])
            print("\t".join(map(self._cell, [*self.lead, *renamed, *self._columns])))

    def write(self, fields: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        self.start(list(fields))
        if self._as_json:
            renamed = dict(zip(_unlike(list(fields), [*self.lead, *row]), fields.values(), strict=True))
            print(json.dumps({**self.lead, **renamed, **row}))
            return
        passed = [_as_text(fields.get(name)) for name in self._names_for(fields)]
        print("\t".join(map(self._cell, [*self.lead.values(), *passed, *(row[name] for name in self._columns)])))

    def write_table(self, table: WholeTable, figures: Sequence[Mapping[str, Any]], of_row: Sequence[int]) -> None:
        """Prints what `write` would for each row of the table, but many times as fast.

        `of_row` has each row's index in `figures`.
        """
        if self._as_json:
            for chosen, *cells in zip(of_row, *table.columns.values(), strict=True):
                fields = zip(table.columns, cells, strict=True)
                self.write({name: cell for name, cell in fields if cell is not ABSENT}, figures[chosen])
            return
        self.start(list(table.columns))
        columns: list[Iterable[str]] = [[str(value)] * len(of_row) for value in self.lead.values()]
        columns += [self._cells(table, name) for name in self._names_for(table.columns)]
        endings = ["\t".join(self._cell(row[column]) for column in self._columns) + "\n" for row in figures]
        lines = map("\t".join, zip(*columns, map(endings.__getitem__, of_row), strict=True))
        while text := "".join(itertools.islice(lines, _ROWS_AT_ONCE)):
            sys.stdout.write(text)

    def _names_for(self, fields: Iterable[str]) -> list[str]:
        """Returns the names of the first row's fields. Refuses any of `fields` that is not among them."""
        names = self._field_names or []
        for name in fields:
            if name not in names:
                raise UserError(
                    f"{name} is in a later row but not in the first, so TSV has no column for it; use --json"
                )
        return names

    def _cells(self, table: WholeTable, name: str) -> Iterable[str]:
        """Returns a column's cells as they are printed. Each distinct value is formatted only once."""
        column = table.columns.get(name) or [""] * len(table.lines)
        if table.is_json:
            column = ["" if cell is ABSENT else _as_text(cell) or "" for cell in column]
        distinct = set(column)
        if not _MAY_CHANGE.search("\0".join(["", *distinct])):
            return column
        return map({cell: self._cell(cell) for cell in distinct}.__getitem__, column)

    def _cell(self, value: object) -> str:
        """Formats a value as a TSV cell, without tabs or line breaks.

        A cell that holds a quote is quoted, because R would take a bare quote for the start of quoting.
        """
        if value is None:
            return ""
        if isinstance(value, float):
            return f"{value:.6f}"
        if isinstance(value, int):
            return f"{value:d}"
        text = " ".join(str(value).split())
        if self._spreadsheet:
            text = str(spreadsheet_text(text))
        if '"' not in text:
            return text
        escaped = text.replace('"', '""')
        return f'"{escaped}"'


def _as_text(value: object) -> str | None:
    """Returns a field as text. A value other than a string or None becomes JSON, which keeps its digits and shape."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _unlike(names: Sequence[str], own: Sequence[str]) -> list[str]:
    """Returns `names`, with any that clashes with one of our `own` columns renamed to input_NAME."""
    renamed = []
    for original in names:
        name = original
        while name in own or (name != original and name in names):
            name = f"input_{name}"
        renamed.append(name)
    return renamed
