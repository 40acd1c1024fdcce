"""Where in a file its text is: in lines, in paragraphs, after ids or in a column."""

import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.text.prose import sentence_lines
from lm.text.reading import clean, whole_lines
from lm.text.tables import find_column, read_table, text_in

NEWEST_RULES = 3
_END_OF_TEXT = re.compile(r"<\|(?:end|start|begin)_?of_?text\|>")
# wikiextractor writes an article between <doc id=... title=...> and </doc>.
_ARTICLE_TAG = r'<doc(?: \w+=".*")?>|</doc>'
_LINE_BETWEEN_DOCUMENTS = re.compile(rf"^[ \t]*(?:{_ARTICLE_TAG}|{_END_OF_TEXT.pattern})[ \t]*$", re.MULTILINE)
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
    language: str = "en"
    rules: int = NEWEST_RULES  # `data.rules`
    as_written: bool = False

    def text(self, pieces: Iterable[str], name: str) -> Iterator[str]:
        """Returns pieces with a line for each line, row or sentence. Prose has a blank line after each paragraph."""
        if self.column is not None or self.keyed:
            return self.text_of_rows([item.text for item in items] for items in self._fielded(pieces, name))
        return self._in_sentences(pieces)

    def text_of_rows(self, batches: Iterable[list[str]]) -> Iterator[str]:
        """Returns pieces as `text` does, from batches of row texts. Prose keeps the paragraph breaks within a row."""
        end = "\n\n" if self.prose else "\n"
        if not (self.prose and self.rules >= 3):
            batches = ([" ".join(row.split()) for row in rows] for rows in batches)
        return self._in_sentences(end.join([*rows, ""]) for rows in batches)

    def _in_sentences(self, pieces: Iterable[str]) -> Iterator[str]:
        unmarked = map(self.without_marks, pieces)
        return sentence_lines(unmarked, self.language, self.rules) if self.prose else unmarked

    def without_marks(self, text: str) -> str:
        """Replaces the separators between documents, such as <|endoftext|> and wikiextractor's <doc> tags.

        A separator on a line of its own becomes a blank line. Within a line, <|endoftext|> becomes a paragraph break in
        prose, and <eos> otherwise.
        """
        if self.rules < 3 or self.as_written or "<" not in text:
            return text
        return _END_OF_TEXT.sub("\n\n" if self.prose else " <eos> ", _LINE_BETWEEN_DOCUMENTS.sub("", text))

    def items(self, pieces: Iterable[str], name: str) -> Iterator[list[Item]]:
        """Returns an item for each line, row or sentence, in batches of as many as have arrived.

        Blank lines appear as they do in `text`.
        """
        if self.column is None and not self.keyed:
            return ([Item(line, {}) for line in lines] for lines in whole_lines(self.text(pieces, name)))
        batches = self._fielded(pieces, name)
        return ([part for item in items for part in self._parts_of(item)] for items in batches)

    def _parts_of(self, row: Item) -> list[Item]:
        if not self.prose:
            return [row._replace(text=self.without_marks(row.text))]
        sentences = "".join(self._in_sentences([f"{row.text}\n"])).split("\n")
        return [Item(sentence, row.fields) for sentence in sentences if sentence] or [row._replace(text="")]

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
