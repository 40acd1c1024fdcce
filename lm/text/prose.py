"""Turns raw text into sentences: paragraphs are unwrapped and then split, a bounded stretch at a time."""

import re
from collections.abc import Iterable, Iterator

import sentencex

from lm.text.scripts import UNSPACED, straighten_quotes

_STRETCH = 8000  # characters that are split at once, and so the longest sentence
_BROKEN_AT_HYPHEN = re.compile(r"[^\s-]-$")
_SOFT_HYPHEN = "\u00ad"
_EDGE_APOSTROPHE = re.compile(r"(?<!\w)'|'(?!\w)")
_OPENING = re.compile(r"(?<![^\s(\[\"\u2014-])'\S")
_ELISION = re.compile(
    r"'(\d\ds?|t(is|was|were|will|would|ween|wixt|ain't)|em|till?|cause|bout|neath|gainst|mongst|n|im|er|ere)\b",
    re.IGNORECASE,
)


def sentence_lines(pieces: Iterable[str], first_rules: bool = False) -> Iterator[str]:
    """Yields the sentences that each piece from `read_text` completes, one a line. A blank line ends a paragraph.

    By `first_rules`, which saved runs keep, any apostrophe can open a quotation and a soft hyphen joins no lines.
    """
    paragraph = _Paragraph(first_rules)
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


def split_sentences(paragraph: str, first_rules: bool = False) -> list[str]:
    """Splits a paragraph into sentences that, joined, are `paragraph`. Curly and straight quotes give the same cuts."""
    straight = straighten_quotes(paragraph)
    if not first_rules and "'" in straight:
        straight = _without_apostrophes(straight)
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


def _without_apostrophes(text: str) -> str:
    """Puts a letter in the place of each ' at a word's edge that is no quotation mark.

    sentencex keeps all between two such marks in one sentence, even between those of 'Tis and dogs'.
    """
    characters = list(text)
    marks = [mark.start() for mark in _EDGE_APOSTROPHE.finditer(text)]
    for place in set(marks) - _quotation_marks(text, marks):
        beside = text[place + 1 : place + 2] if _OPENING.match(text, place) else text[place - 1 : place]
        if beside.isalnum():
            characters[place] = beside
    return "".join(characters)


def _quotation_marks(text: str, marks: list[int]) -> set[int]:
    """Pairs each opening mark with the first mark that surely closes it, or else with the last that may."""
    closing_of: dict[int, int] = {}
    opening = None
    for place in marks:
        if _OPENING.match(text, place):
            opening = opening if _ELISION.match(text, place) else place
        elif opening is not None:
            closing_of[opening] = place
            if text[place - 1] not in "sn":  # the mark cannot be an apostrophe, as in dogs' or goin'
                opening = None
    return {*closing_of, *closing_of.values()}


class _Paragraph:
    def __init__(self, first_rules: bool) -> None:
        self._first_rules = first_rules
        self._text = ""  # what has not been given out as sentences

    def add(self, line: str) -> list[str]:
        """Adds a line to the paragraph. Returns its first sentences once it has grown long, and otherwise none."""
        line = " ".join(line.split())
        is_within_word = self._text.endswith(_SOFT_HYPHEN) and not self._first_rules
        text = self._text + ("" if is_within_word else _joint(self._text, line)) + line
        sentences = []
        start = 0
        while len(text) - start > _STRETCH:
            complete = _complete_sentences(text[start : start + _STRETCH], self._first_rules)
            sentences += complete
            start += sum(map(len, complete))
        self._text = text[start:]
        return _stripped(sentences)

    def end(self) -> list[str]:
        """Ends the paragraph. Returns its remaining sentences and then a blank, or nothing if it is empty."""
        text = self._text
        self._text = ""
        return [*_stripped(split_sentences(text, self._first_rules)), ""] if text else []


def _stripped(sentences: list[str]) -> list[str]:
    return [sentence.strip() for sentence in sentences if sentence.strip()]


def _joint(before: str, line: str) -> str:
    """Returns what the line break between `before` and `line` stood for: a space, or nothing."""
    if not before or _BROKEN_AT_HYPHEN.search(before[-2:]):
        return ""
    return "" if UNSPACED.match(before[-1]) and UNSPACED.match(line[0]) else " "


def _complete_sentences(stretch: str, first_rules: bool) -> list[str]:
    """Returns the sentences of `stretch` without the last, which may go on beyond it.

    If there is only one sentence, it is cut at its last space and the first part is returned.
    """
    *complete, _ = split_sentences(stretch, first_rules)
    return complete or [stretch[: stretch.rfind(" ", 1) + 1 or len(stretch)]]
