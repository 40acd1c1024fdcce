"""Prints a verb's rows, as TSV or JSON Lines, each after the fields that came with its text."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from lm.runs.tables import spreadsheet_text
from lm.system.errors import UserError

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?")


class RowWriter:
    def __init__(self, columns: Sequence[str], as_json: bool, header: bool, spreadsheet: bool) -> None:
        self._columns = list(columns)
        self._as_json = as_json
        self._wants_header = header and not as_json
        self._spreadsheet = spreadsheet
        self._field_names: list[str] | None = None

    def start(self, field_names: Sequence[str] = ()) -> None:
        """Prints the header, the first time."""
        if self._field_names is not None:
            return
        self._field_names = list(field_names)
        if self._wants_header:
            print("\t".join(map(self._cell, [*_unlike(field_names, self._columns), *self._columns])))

    def write(self, fields: Mapping[str, Any], row: Mapping[str, Any]) -> None:
        self.start(list(fields))
        if self._as_json:
            print(json.dumps(dict(zip(_unlike(list(fields), list(row)), fields.values(), strict=True)) | dict(row)))
            return
        names = self._field_names or []
        for name in fields:
            if name not in names:
                raise UserError(
                    f"{name} is in a later row but not in the first, so TSV has no column for it; use --json"
                )
        passed = [_as_text(fields.get(name)) for name in names]
        print("\t".join(map(self._cell, [*passed, *(row[column] for column in self._columns)])))

    def _cell(self, value: object) -> str:
        """Without tabs or line breaks, and quoted if it holds a quote, which R would take for the start of quoting."""
        if value is None:
            return ""
        if isinstance(value, float):
            return f"{value:.6f}"
        if isinstance(value, int):
            return f"{value:d}"
        text = " ".join(str(value).split())
        if self._spreadsheet and not _NUMBER.fullmatch(text):
            text = str(spreadsheet_text(text))
        if '"' not in text:
            return text
        escaped = text.replace('"', '""')
        return f'"{escaped}"'


def _as_text(value: object) -> str | None:
    """A field of JSON keeps its own digits and shape."""
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _unlike(names: Sequence[str], own: Sequence[str]) -> list[str]:
    """A field that is named like a column of ours becomes input_NAME."""
    renamed = []
    for original in names:
        name = original
        while name in own or (name != original and name in names):
            name = f"input_{name}"
        renamed.append(name)
    return renamed
