"""Splits a paragraph into sentences with sentencex, after masking the punctuation that would mislead it."""

import functools
import re

import regex
import sentencex

from lm.text.languages import language_code
from lm.text.scripts import SENTENCE_END, UNSPACED, straighten_quotes

# The pattern starts with a literal character, which makes the search quick.
_EDGE_APOSTROPHE = re.compile(r"'(?:(?<!\w')|(?!\w))")
_OPENING = re.compile(r"(?<![^\s(\[\"\u2014-])'\S")
_ENGLISH_ELISION = re.compile(
    r"'(\d\ds?|t(is|was|were|will|would|ween|wixt|ain't)|em|till?|cause|bout|neath|gainst|mongst|n|im|er|ere)\b",
    re.IGNORECASE,
)
_QUOTE_WITHIN_WORD = regex.compile(rf'"(?<=[\p{{L}}\p{{M}}].)(?<!{UNSPACED.pattern}.)(?=\p{{L}})(?!{UNSPACED.pattern})')
_CLOSING_QUOTE = regex.compile(r'(?<=\S)"(?!\w)')
_DANDA = "\u0964"  # the Devanagari full stop, which is never part of an abbreviation


def split_sentences(paragraph: str, language: str, rules: int) -> list[str]:
    """Returns sentences that, joined, are `paragraph`. Curly and straight quotes give the same cuts.

    `rules` is `data.rules`. Its older values keep the splitting that saved runs were trained with.
    """
    code = language_code(language)
    copy = straighten_quotes(paragraph)  # Every character keeps its place.
    if rules >= 2 and "'" in copy:
        copy = _without_apostrophes(copy, is_english=code == "en")
    if rules >= 3 and _QUOTE_WITHIN_WORD.search(copy):
        copy = _without_quotes_within_words(copy)
    if rules >= 3 and not copy.isascii():
        copy = SENTENCE_END.sub(lambda mark: _known_end(mark[0]), copy)
    starts = []
    end = 0
    for sentence in sentencex.segment(code, copy):
        sentence = sentence.strip()
        start = copy.find(sentence, end)
        if sentence and start >= 0:
            starts.append(start)
            end = start + len(sentence)
    cuts = starts[1:]
    return [paragraph[start:stop] for start, stop in zip([0, *cuts], [*cuts, len(paragraph)], strict=True)]


@functools.cache
def _known_end(mark: str) -> str:
    """Returns `mark` if sentencex ends a sentence at it, and otherwise a danda. It misses some, such as Khmer's."""
    return mark if len(sentencex.segment("en", f"One end{mark} Another end{mark}")) == 2 else _DANDA


def _without_quotes_within_words(text: str) -> str:
    """Masks each " between two letters, as in a Hebrew acronym, by repeating the character before it.

    Such a mark is kept if it closes a quotation, as before a Korean particle. A closing mark that is left without an
    opening one is masked too.
    """
    characters = list(text)
    marks = [mark.start() for mark in re.finditer('"', text)]
    within_words = {mark.start() for mark in _QUOTE_WITHIN_WORD.finditer(text)}
    is_open = False
    for number, place in enumerate(marks):
        if place in within_words:
            later = next((other for other in marks[number:] if other not in within_words), None)
            counts = is_open and (later is None or not _CLOSING_QUOTE.match(text, later))
        else:
            counts = is_open or not _CLOSING_QUOTE.match(text, place)
        if counts:
            is_open = not is_open
        else:
            characters[place] = text[place - 1]
    return "".join(characters)


def _without_apostrophes(text: str, is_english: bool) -> str:
    """Masks each apostrophe at a word's edge with the letter beside it. Single quotation marks are kept.

    sentencex takes any two such marks for a quotation, and never splits between them, even from 'Tis to dogs'.
    """
    characters = list(text)
    marks = [mark.start() for mark in _EDGE_APOSTROPHE.finditer(text)]
    for place in set(marks) - _quotation_marks(text, marks, is_english):
        beside = text[place + 1 : place + 2] if _OPENING.match(text, place) else text[place - 1 : place]
        if beside.isalnum():
            characters[place] = beside
    return "".join(characters)


def _quotation_marks(text: str, marks: list[int], is_english: bool) -> set[int]:
    """Returns the positions of the `marks` that are quotation marks, and not apostrophes.

    Each opening mark is paired with the first mark that surely closes it, or else with the last that might.
    """
    closing_of: dict[int, int] = {}
    opening = None
    for place in marks:
        if _OPENING.match(text, place):
            opening = opening if is_english and _ENGLISH_ELISION.match(text, place) else place
        elif opening is not None:
            closing_of[opening] = place
            may_be_apostrophe = is_english and text[place - 1] in "sn"  # as in dogs' or goin'
            if not may_be_apostrophe:
                opening = None
    return {*closing_of, *closing_of.values()}
