"""Guesses whether a text's lines were wrapped at a fixed width, or are each a sentence."""

import itertools
from collections.abc import Sequence

import regex

from lm.text.scripts import UNSPACED

SAMPLE_CHARACTERS = 50_000
_FEWEST_BREAKS = 3
_FEWEST_LINES = 9  # a shorter list of items can look wrapped by chance
_ENDS_SENTENCE = regex.compile(r"\p{Sentence_Terminal}\W*$")
_SENTENCE_STARTS_WITHIN = regex.compile(
    r"\w\w\p{Sentence_Terminal}\W? +\W?\p{L}|(?=\p{Sentence_Terminal})\p{East_Asian_Width=W}\w|[\uff01\uff1f]\w"
)
_FIRST_WORD = regex.compile(rf"{UNSPACED.pattern}|\S+")


def most(facts: Sequence[bool], share: float = 0.9) -> bool:
    return sum(facts) >= share * len(facts)


def ends_sentence(line: str) -> bool:
    return _ENDS_SENTENCE.search(line) is not None


def lines_of(sample: str) -> list[str]:
    return [line.strip() for line in sample[:SAMPLE_CHARACTERS].split("\n")]


def _line_breaks(lines: Sequence[str]) -> list[tuple[str, str]]:
    """Returns the pair of lines on either side of each line break within a paragraph."""
    return [(line, after) for line, after in itertools.pairwise(lines) if line and after]


def are_full(lines: Sequence[str]) -> bool:
    """Returns whether most lines within a paragraph end where the next word would not have fitted."""
    breaks = _line_breaks(lines)
    if not breaks:
        return True
    lengths = sorted(len(line) for line, _ in breaks)
    width = lengths[len(lengths) * 9 // 10]
    return most([len(line) + 1 + len(_FIRST_WORD.findall(after)[0]) > 0.9 * width for line, after in breaks], 0.7)


def is_hard_wrapped(lines: Sequence[str]) -> bool:
    """Returns whether the text is wrapped at a fixed width: its lines are full, and sentences end within them."""
    breaks = _line_breaks(lines)
    if len(breaks) < _FEWEST_BREAKS:
        return False
    starts = [line[0] for line in lines if line]
    start_in_both_cases = any(map(str.isupper, starts)) and any(map(str.islower, starts))
    if len(breaks) < _FEWEST_LINES and not start_in_both_cases:
        return False
    end_anywhere = [not ends_sentence(line) for line, _ in breaks]
    have_ends_within = [bool(_SENTENCE_STARTS_WITHIN.search(line)) for line, _ in breaks]
    return are_full(lines) and most(end_anywhere, 0.5) and most(have_ends_within, 0.1)


def has_unmarked_sentences(lines: Sequence[str]) -> bool:
    """Returns whether each line seems to be a sentence, though none ends with a mark."""
    if len(_line_breaks(lines)) < _FEWEST_LINES or are_full(lines):
        return False
    return most([not ends_sentence(line) for line in lines if line], 0.95)
