"""Converts a table that R's `write.table` saved into standard CSV or TSV, line for line.

R starts each row with a row name, for which the header has no cell. It may separate cells by spaces, and it escapes a
double quote with a backslash.
"""

import re
from collections.abc import Iterable, Iterator

from lm.text.header import plain_name

_QUOTED = r'"(?:\\"|[^"\\]|\\(?!"))*"'
_SEPARATORS = "\t,; "


def by_csv_rules(head: list[str], lines: Iterable[str], column: str) -> Iterable[str]:
    """Returns `lines`, converted if their start (`head`) shows that R wrote them. Row names get a header cell."""
    header, *rows = [line for line in head if line.strip()] or [""]
    if not rows or header != head[0]:
        return lines
    if '"' not in header:
        names, cells = header.split("\t"), [row.split("\t") for row in rows]
        is_numbered = _has_row_names(names, cells, column) and all(row[0].isdecimal() for row in cells)
        # A row with a trailing tab also has one cell too many, but its columns are not shifted.
        if is_numbered and all(row[-1] or row[_place_of(column, names)].isdecimal() for row in cells):
            return (line if number else f"\t{line}" for number, line in enumerate(lines))
    for separator in _SEPARATORS:
        if not re.fullmatch(rf"{_QUOTED}({separator}{_QUOTED})*", header):
            continue
        cell = re.compile(rf'{_QUOTED}|[^"{separator}]+')
        names = cell.findall(header)
        cells = [found for row in rows if separator.join(found := cell.findall(row)) == row]
        if cells and all(row[0].startswith('"') for row in cells) and _has_row_names(names, cells, column):
            return _rewritten(lines, separator, has_row_names=True)
        breaks_csv_rules = (separator == " " and len(names) > 1) or any('\\"' in row for row in rows)
        if breaks_csv_rules and [len(row) for row in cells] == [len(names)] * len(rows):
            return _rewritten(lines, separator, has_row_names=False)
    return lines


def _place_of(column: str, names: list[str]) -> int:
    return [plain_name(name.strip('"')) for name in names].index(plain_name(column))


def _has_row_names(names: list[str], rows: list[list[str]], column: str) -> bool:
    """Returns whether each row has one more cell than the header, starts with a name, and then has text in `column`."""
    if plain_name(column) not in (plain_name(name.strip('"')) for name in names):
        return False
    if not all(len(row) == len(names) + 1 and " " not in row[0] for row in rows):
        return False
    texts = [row[_place_of(column, names) + 1].strip('"') for row in rows]
    return any(any(map(str.isalpha, text)) and text != "NA" for text in texts)


def _rewritten(lines: Iterable[str], separator: str, has_row_names: bool) -> Iterator[str]:
    is_within_quotes = False
    for number, line in enumerate(lines):
        if has_row_names and number == 0:
            line = f'""{separator}{line}'
        parts = line.replace('\\"', '""').split('"')
        if separator == " ":
            outside = slice(int(is_within_quotes), None, 2)
            parts[outside] = [part.replace(" ", "\t") for part in parts[outside]]
        is_within_quotes ^= len(parts) % 2 == 0
        yield '"'.join(parts)
