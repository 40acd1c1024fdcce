"""A file that a verb reads."""

import itertools
from collections.abc import Iterator
from pathlib import Path

from lm.data import misreading as advice
from lm.data.layout import Item, Layout
from lm.data.reading import name_of, read_text, whole_lines
from lm.system.errors import warn


class TextFile:
    def __init__(self, argument: str, encoding: str) -> None:
        self._path = None if argument == "-" else Path(argument).expanduser()
        self._encoding = encoding
        self.name = name_of(self._path)

    def pieces(self) -> Iterator[str]:
        return read_text(self._path, self._encoding, "--encoding ")

    def lines(self) -> Iterator[str]:
        return itertools.chain.from_iterable(whole_lines(self.pieces()))

    def text(self, layout: Layout) -> Iterator[str]:
        return layout.text(self._advised_pieces(layout), self.name)

    def items(self, layout: Layout) -> Iterator[list[Item]]:
        return layout.items(self._advised_pieces(layout), self.name)

    def _advised_pieces(self, layout: Layout) -> Iterator[str]:
        """Warns if the file's start suits another layout."""
        is_plain = layout.column is None and not layout.keyed
        for number, piece in enumerate(self.pieces()):
            if number == 0 and is_plain and (message := advice.layout_advice(piece, advice.FLAGS, layout.prose)):
                warn(f"{self.name}: {message}")
            yield piece
