"""Reads a text file according to its extension and a `Layout`. Training and the other commands both use it."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path

from lm.system.errors import UserError
from lm.text import kinds, misreading, parquet
from lm.text.archives import ARCHIVES, AnyPath, Member, open_archive
from lm.text.header import likeliest_names, listed
from lm.text.layout import NEWEST_RULES, Item, Layout
from lm.text.misreading import FLAGS, Options
from lm.text.reading import name_of, read_text, whole_lines
from lm.text.tables import head_of

_ONE_SENTENCE_A_LINE = {".train", ".dev", ".test"}  # BabyLM's, whose speakers' labels would pass for a table


def _only_file_in(archive: Path) -> Member:
    files = [file for file in open_archive(archive).files() if not any(map(kinds.LITTER.fullmatch, file.path.parts))]
    if len(files) != 1:
        raise UserError(f"{archive} holds {len(files)} files, where one is needed; unpack it, and name those to read")
    return files[0]


class TextFile:
    def __init__(
        self,
        source: AnyPath | bytes | None,
        encoding: str,
        options: Options = FLAGS,
        as_written: bool = False,
        rules: int = NEWEST_RULES,
    ) -> None:
        """Takes a path, bytes, or None for standard input.

        With `as_written` the source is read as plain text, whatever it is called or looks like.
        """
        if isinstance(source, Path) and source.is_file() and kinds.extension_of(source) in ARCHIVES:
            source = _only_file_in(source)
        self._source = source
        self._encoding = encoding
        self._options = options
        self._as_written = as_written
        self._rules = rules
        self._extension = kinds.extension_of(source) if isinstance(source, AnyPath) and not as_written else ""
        self.name = name_of(source)
        self._kept: list[str] | None = None

    @classmethod
    def from_argument(cls, argument: str, encoding: str, as_written: bool = False) -> "TextFile":
        return cls(None if argument == "-" else Path(argument).expanduser(), encoding, FLAGS, as_written)

    @property
    def _regular_file(self) -> AnyPath | None:
        return self._source if isinstance(self._source, AnyPath) and self._source.is_file() else None

    @property
    def is_table(self) -> bool:
        return self._extension in kinds.TABLES

    def keep(self) -> None:
        """Reads a pipe to its end and keeps the text, so that it can be read several times as a file can."""
        if self._regular_file is None:
            self._kept = list(self._pieces())

    def lines(self) -> Iterator[str]:
        return itertools.chain.from_iterable(whole_lines(self._pieces()))

    def text(self, layout: Layout, checks_look: bool = True) -> Iterator[str]:
        """Returns the file's text in pieces, as `Layout.text` does.

        It refuses JSON that is read as plain text and, with `checks_look`, any file whose start suits another layout.
        """
        if self._extension == kinds.PARQUET and layout.column is not None and self._regular_file:
            return layout.text_of_rows(parquet.texts_in(self._regular_file, layout.column))
        return self._own(layout).text(self._pieces_for(layout, checks_look), self.name)

    def items(self, layout: Layout) -> Iterator[list[Item]]:
        return self._own(layout).items(self._pieces_for(layout, checks_look=True), self.name)

    def _own(self, layout: Layout) -> Layout:
        """Returns the layout for this file: `prose` is off for a treebank, whose sentences are marked already."""
        prose = layout.prose and self._extension != kinds.TREEBANK
        return dataclasses.replace(layout, prose=prose, as_written=self._as_written)

    def _pieces(self) -> Iterator[str]:
        if self._kept is not None:
            return iter(self._kept)
        if path := self._regular_file:
            if self._extension == kinds.PARQUET:
                return parquet.as_json_lines(path)
            if self._extension in kinds.SHEETS:
                return kinds.sheet_as_csv(path, self._rules)
            if self._extension in kinds.UNREADABLE:
                kind, cure = kinds.UNREADABLE[self._extension]
                raise UserError(f"{self.name} is {kind} ({self._extension}), whose markup would count as words; {cure}")
        pieces = read_text(self._source, self._encoding, self._options.encoding)
        if self._extension == kinds.TREEBANK:
            return kinds.treebank_sentences(itertools.chain.from_iterable(whole_lines(pieces)), self.name)
        return pieces

    def _pieces_for(self, layout: Layout, checks_look: bool) -> Iterator[str]:
        is_plain = layout.column is None and not layout.keyed
        if layout.column is None and self._extension in kinds.TABLES and (is_plain or self._extension != ".tsv"):
            self._refuse_table()
        is_known = self._as_written or self._extension in (kinds.TREEBANK, *_ONE_SENTENCE_A_LINE)
        for number, piece in enumerate(self._pieces()):
            if number == 0 and is_plain and not is_known and (checks_look or misreading.is_json_lines(piece)):
                misreading.check_layout(layout.without_marks(piece), self.name, self._options, layout.prose)
            yield piece

    def _refuse_table(self) -> None:
        if self._extension == kinds.PARQUET and self._regular_file:
            names = listed(parquet.column_names(self._regular_file))
        else:
            names = listed(likeliest_names(head_of(self.lines())))
        cure = f"name the text's with {self._options.column}"
        if self._extension not in (kinds.PARQUET, *kinds.SHEETS):
            cure += f" or, if each line is only text, use {self._options.as_written}"
        raise UserError(f"{self.name} is a table, with the columns {names or '(none)'}; {cure}")
