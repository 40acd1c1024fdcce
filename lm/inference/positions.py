"""Uses a table's word positions to check that no word is missing, or to find its words in the whole text."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import regex

from lm.system.errors import UserError
from lm.text.reading import clean

NAME_THE_TEXT = "give every word a row, or name a column that holds the whole text with --text-column"
_NO_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]")


@dataclass
class Entry:
    """Holds the words at one position of a text: one, several or none. Any number of rows may share an entry."""

    words: list[str]
    surprisal: float | None = None
    oov: bool | None = None
    eos_surprisal: float | None = None


Placed = dict[float, Entry]  # a text's entries by position


def check_none_is_missing(texts: Mapping[str, Placed], column: str) -> None:
    """Raises an error if a text's positions skip a word or start late. The keys of `texts` name them in messages.

    A text may start where another ends, as a story's sentences do.
    """
    next_positions = {max(text) + step for text in texts.values() for step in (1, len(text[max(text)].words) or 1)}
    starts = [min(text) for text in texts.values()]
    first = 0 if min(starts, default=1) == 0 else 1
    for (name, text), start in zip(texts.items(), starts, strict=True):
        if start > first and start not in next_positions:
            raise UserError(f"{name} starts at {column} {start:.15g}, so words are missing before it; {NAME_THE_TEXT}")
        for before, after in itertools.pairwise(sorted(text)):
            if after - before > max(1, len(text[before].words)):
                raise UserError(f"{name} has no word between {column} {before:.15g} and {after:.15g}; {NAME_THE_TEXT}")


def within_whole_text(placed: Placed, text: str, name: str) -> list[Entry]:
    """Returns entries that cover every word of `text`. Those in `placed` are reused, and take the text's spelling.

    Positions count from 1 or from 0, whichever makes the words agree.
    """
    words = clean(text).split()
    misfits = {first: _misfits(placed, words, first) for first in (1, 0)}
    first = min(misfits, key=lambda first: len(misfits[first]))
    if misfits[first]:
        position = misfits[first][0]
        raise UserError(
            f"{name}: {' '.join(placed[position].words)!r} is not word {position:.15g} of {' '.join(words)[:60]!r}; "
            "give positions that count the text's space-separated words"
        )
    entries: list[Entry] = []
    index = 0
    while index < len(words):
        entry = placed.get(index + first) or Entry([""])
        entry.words = words[index : index + len(entry.words)]
        entries.append(entry)
        index += len(entry.words)
    return entries


def _misfits(placed: Placed, words: list[str], first: int) -> list[float]:
    """Returns the positions at which the table's words differ from the text's, ignoring case and punctuation."""
    misfits = []
    free = 0
    for position, entry in sorted(placed.items()):
        start = int(position) - first
        own = words[start : start + len(entry.words)] if start >= free and position.is_integer() else []
        if list(map(_letters, own)) != list(map(_letters, entry.words)):
            misfits.append(position)
        free = max(free, start + len(entry.words))
    return misfits


def _letters(word: str) -> str:
    return _NO_LETTER.sub("", word).casefold()
