"""Where in a file its text is: in lines, in paragraphs, after ids or in a column."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.text.prose import sentence_lines
from lm.text.reading import clean, whole_lines
from lm.text.tables import find_column, read_table, text_in

_ROWS_AT_ONCE = 4096


class Item(NamedTuple):
    text: str
    fields: dict[str, Any]  # its id, or the other cells of its row


@dataclass(frozen=True)
class Layout:
    """Says where a file's text is: in lines, in paragraphs of prose, after ids or in a column.

    Its methods take the pieces of one file from `read_text`, and the file's name for messages.
    """

    prose: bool = False
    column: str | None = None
    keyed: bool = False
    first_rules: bool = False  # see `sentence_lines`

    def text(self, pieces: Iterable[str], name: str) -> Iterator[str]:
        """Returns pieces with a line for each line, row or sentence. Prose has a blank line after each paragraph."""
        if self.column is not None or self.keyed:
            end = "\n\n" if self.prose else "\n"
            batches = self._fielded(pieces, name)
            pieces = ("".join(" ".join(item.text.split()) + end for item in items) for items in batches)
        return sentence_lines(pieces, self.first_rules) if self.prose else iter(pieces)

    def items(self, pieces: Iterable[str], name: str) -> Iterator[list[Item]]:
        """Returns an item for each line, row or sentence, in batches of as many as have arrived.

        Blank lines appear as they do in `text`.
        """
        if self.column is None and not self.keyed:
            return ([Item(line, {}) for line in lines] for lines in whole_lines(self.text(pieces, name)))
        batches = self._fielded(pieces, name)
        if not self.prose:
            return batches
        return ([sentence for item in items for sentence in _sentences(item)] for items in batches)

    def _fielded(self, pieces: Iterable[str], name: str) -> Iterator[list[Item]]:
        batches = whole_lines(pieces)
        if self.column is None:
            return ([_after_id(line) for line in lines if line.strip()] for lines in batches)
        items = _in_column(itertools.chain.from_iterable(batches), name, self.column)
        return iter(lambda: list(itertools.islice(items, _ROWS_AT_ONCE)), [])


def _after_id(line: str) -> Item:
    key, *text = line.split(maxsplit=1)
    return Item("".join(text).rstrip(), {"id": key})


def _in_column(lines: Iterable[str], name: str, column: str) -> Iterator[Item]:
    for row in read_table(lines, name, column):
        text = clean(text_in(row, column, name))  # JSON's escapes have got past the reader
        del row.cells[find_column(row.cells, column, name)]
        yield Item(text, row.cells)


def _sentences(item: Item) -> list[Item]:
    sentences = "".join(sentence_lines([f"{item.text}\n"])).split("\n")
    return [Item(sentence, item.fields) for sentence in sentences if sentence] or [item]
