"""Splits a table's lines into cells, by CSV's rules of quoting."""

import contextlib
import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence

_LONGEST_CELL = 10_000_000


class Records:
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
        """Parses the record that starts at the line `first`. On failure, it puts back the further lines it took."""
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
    """Returns whether each line is by itself a row of `width` tab-separated cells.

    Quotes that span such lines are only text, as when dialogue has a sentence in each row.
    """
    return width > 1 and all(line.count("\t") == width - 1 for line in lines)


def is_empty(cells: Sequence[str]) -> bool:
    return not "".join(cells).strip()
