"""Raw text as sentences: paragraphs are unwrapped and then split, a bounded stretch at a time."""

import re
from collections.abc import Iterable, Iterator

import sentencex

from lm.data.scripts import UNSPACED, straighten_quotes

_STRETCH = 8000  # characters that are split at once, and so the longest sentence
_BROKEN_AT_HYPHEN = re.compile(r"[^\s-]-$")


def sentence_lines(pieces: Iterable[str]) -> Iterator[str]:
    """The sentences that each piece from `read_text` completes: one a line, with a blank line after a paragraph."""
    paragraph = _Paragraph()
    line_has_words = False
    for piece in pieces:
        sentences = []
        *lines, unfinished = piece.split("\n")
        for line in lines:
            if line.strip():
                sentences += paragraph.add(line)
            elif not line_has_words:
                sentences += paragraph.end()
            line_has_words = False
        if unfinished.strip():
            sentences += paragraph.add(unfinished)
            line_has_words = True
        yield _as_lines(sentences)
    yield _as_lines(paragraph.end())


def _as_lines(sentences: list[str]) -> str:
    return "".join(f"{sentence}\n" for sentence in sentences)


def split_sentences(paragraph: str) -> list[str]:
    """Joined, they are `paragraph`. Curly and straight quotes give the same cuts."""
    straight = straighten_quotes(paragraph)
    starts = []
    end = 0
    for sentence in sentencex.segment("en", straight):
        sentence = sentence.strip()
        start = straight.find(sentence, end)
        if sentence and start >= 0:
            starts.append(start)
            end = start + len(sentence)
    cuts = starts[1:]
    return [paragraph[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(paragraph)], strict=True)]


class _Paragraph:
    def __init__(self) -> None:
        self._text = ""  # what has not been given out as sentences

    def add(self, line: str) -> list[str]:
        """Returns the first sentences of a paragraph that has grown long."""
        line = " ".join(line.split())
        text = self._text + _joint(self._text, line) + line
        sentences = []
        start = 0
        while len(text) - start > _STRETCH:
            complete = _complete_sentences(text[start : start + _STRETCH])
            sentences += complete
            start += sum(map(len, complete))
        self._text = text[start:]
        return _stripped(sentences)

    def end(self) -> list[str]:
        """The remaining sentences, and a blank."""
        text = self._text
        self._text = ""
        return [*_stripped(split_sentences(text)), ""] if text else []


def _stripped(sentences: list[str]) -> list[str]:
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _joint(before: str, line: str) -> str:
    """What the line break between them stood for."""
    if not before or _BROKEN_AT_HYPHEN.search(before[-2:]):
        return ""
    return "" if UNSPACED.match(before[-1]) and UNSPACED.match(line[0]) else " "


def _complete_sentences(stretch: str) -> list[str]:
    """The last may go on beyond the stretch. If it is the only one, it is cut at a space."""
    *complete, _ = split_sentences(stretch)
    return complete or [stretch[: stretch.rfind(" ", 1) + 1 or len(stretch)]]
