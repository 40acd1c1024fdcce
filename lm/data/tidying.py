"""Removes what is in a text but is no part of its words: written sentence marks, invisible characters and italics."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from lm.data.vocabulary import EOS
from lm.text.scripts import UNSPACED

_MARK = r"<(?:/?s|eos|bos|sos)>"
_MARKS = re.compile(rf"{_MARK}(?:[^\S\n]*{_MARK})*(?P<line_end>[^\S\n]*\n)?", re.IGNORECASE)
_END_MARK = re.compile(r"</s>|<eos>", re.IGNORECASE)
_ZERO_WIDTH_SPACE = "\u200b"
INVISIBLE = re.compile(
    r"[\u00ad\u200b\u2060\u200e\u200f\u061c\u202a-\u202e\u2066-\u2069]"  # hints for breaking lines, and for direction
    r"|\ufeff(?:(?<=\S.)|(?=\S))"  # alone, it is a word of WikiText-2
    r"|[\u200c\u200d](?<![^\x00-\x7f].)(?![^\x00-\x7f])"  # Persian, the Indic scripts and emoji need their joiners
)
# One underscore at a word's edge. That leaves snake_case, and a ____ to be filled in.
ITALICS = re.compile(r"_(?:(?<!\w.)(?=[^\s_])|(?<=[^\s_].)(?!\w))")

_Replacement = Callable[[re.Match[str]], str]


@dataclass(frozen=True)
class Tidier:
    marks: bool  # <s>, </s> and <eos>: every line gets its own <eos>
    italics: bool  # as Project Gutenberg writes them

    def pieces(self, pieces: Iterable[str]) -> Iterator[str]:
        """Tidies running text, in which a mark that ends a sentence becomes a line break."""
        for piece in pieces:
            for pattern, replacement in self._rules(piece, _as_line_break):
                piece = pattern.sub(replacement, piece)
            yield piece

    def line(self, line: str) -> str:
        """Tidies one line, in the middle of which a mark that ends a sentence becomes <eos>."""
        for pattern, replacement in self._rules(line, _as_token):
            line = pattern.sub(replacement, line)
        return line

    def places(self, line: str) -> list[int]:
        """Returns the index in `line` of each character of the tidied line."""
        places = list(range(len(line)))
        for pattern, replacement in self._rules(line, _as_token):
            kept = []
            end = 0
            for match in pattern.finditer(line):
                kept += places[end : match.start()] + [places[match.start()]] * len(replacement(match))
                end = match.end()
            places = kept + places[end:]
            line = pattern.sub(replacement, line)
        return places

    def _rules(self, text: str, for_marks: _Replacement) -> Iterator[tuple[re.Pattern[str], _Replacement]]:
        """Yields the patterns that can apply to `text`, each with its replacement.

        Most text needs none of them, and is then not searched.
        """
        if not text.isascii():
            yield INVISIBLE, _without_invisible
        if self.marks and "<" in text:
            yield _MARKS, for_marks
        if self.italics and "_" in text:
            yield ITALICS, lambda match: ""


def _without_invisible(match: re.Match[str]) -> str:
    """Replaces an invisible character with nothing, or with a space where it separates words.

    A zero-width space does that in scripts such as Thai and Khmer.
    """
    before = match.string[max(match.start() - 1, 0)]
    return " " if match[0] == _ZERO_WIDTH_SPACE and UNSPACED.match(before) else ""


def _as_line_break(marks: re.Match[str]) -> str:
    return "\n" if marks["line_end"] or _END_MARK.search(marks[0]) else " "


def _as_token(marks: re.Match[str]) -> str:
    line = marks.string
    is_within = marks.start() > len(line) - len(line.lstrip()) and marks.end() < len(line.rstrip())
    return f" {EOS} " if is_within and _END_MARK.search(marks[0]) else " "
