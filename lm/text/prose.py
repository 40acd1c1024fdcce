"""Turns raw text into sentences: paragraphs are unwrapped and then split, a bounded stretch at a time."""

import re
from collections.abc import Iterable, Iterator

from lm.text import wrapping
from lm.text.scripts import UNSPACED, writes_no_sentence_ends
from lm.text.sentences import split_sentences

_STRETCH = 8000  # characters that are split at once, and so the longest sentence
_BROKEN_AT_HYPHEN = re.compile(r"[^\s-]-$")
_SOFT_HYPHEN = "\u00ad"


def sentence_lines(pieces: Iterable[str], language: str, rules: int) -> Iterator[str]:
    """Yields the sentences that each piece from `read_text` completes, one a line. A blank line ends a paragraph.

    `rules` is `data.rules`. With 1, a word that is broken at a soft hyphen is not joined again.
    """
    paragraph = _Paragraph(language, rules)
    line_has_words = False
    lines_are_paragraphs = None if rules >= 3 else False
    for piece in pieces:
        if lines_are_paragraphs is None and piece.strip():
            lines_are_paragraphs = _has_only_line_ends(piece)
        sentences = []
        *lines, unfinished = piece.split("\n")
        for line in lines:
            if line.strip():
                sentences += paragraph.add(line)
            if lines_are_paragraphs or not (line.strip() or line_has_words):
                sentences += paragraph.end()
            line_has_words = False
        if unfinished.strip():
            sentences += paragraph.add(unfinished)
            line_has_words = True
        yield _as_lines(sentences)
    yield _as_lines(paragraph.end())


def _has_only_line_ends(sample: str) -> bool:
    """Returns whether line breaks are the only sign of where sentences end, as in Thai that is not hard-wrapped."""
    lines = wrapping.lines_of(sample)
    return writes_no_sentence_ends("".join(lines)) and not wrapping.are_full(lines)


def _as_lines(sentences: list[str]) -> str:
    return "".join(f"{sentence}\n" for sentence in sentences)


class _Paragraph:
    def __init__(self, language: str, rules: int) -> None:
        self._language = language
        self._rules = rules
        self._text = ""  # what has not been given out as sentences

    def add(self, line: str) -> list[str]:
        """Adds a line to the paragraph. Returns its first sentences once it has grown long, and otherwise none."""
        line = " ".join(line.split())
        is_within_word = self._text.endswith(_SOFT_HYPHEN) and self._rules >= 2
        text = self._text + ("" if is_within_word else _joint(self._text, line)) + line
        sentences = []
        start = 0
        while len(text) - start > _STRETCH:
            complete = _complete_sentences(text[start : start + _STRETCH], self._language, self._rules)
            sentences += complete
            start += sum(map(len, complete))
        self._text = text[start:]
        return _stripped(sentences)

    def end(self) -> list[str]:
        """Ends the paragraph. Returns its remaining sentences and then a blank, or nothing if it is empty."""
        text = self._text
        self._text = ""
        return [*_stripped(split_sentences(text, self._language, self._rules)), ""] if text else []


def _stripped(sentences: list[str]) -> list[str]:
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _joint(before: str, line: str) -> str:
    """Returns what the line break between `before` and `line` stood for: a space, or nothing."""
    if not before or _BROKEN_AT_HYPHEN.search(before[-2:]):
        return ""
    return "" if UNSPACED.match(before[-1]) and UNSPACED.match(line[0]) else " "


def _complete_sentences(stretch: str, language: str, rules: int) -> list[str]:
    """Returns the sentences of `stretch` without the last, which may go on beyond it.

    If there is only one sentence, it is cut at its last space and the first part is returned.
    """
    *complete, _ = split_sentences(stretch, language, rules)
    return complete or [stretch[: stretch.rfind(" ", 1) + 1 or len(stretch)]]
