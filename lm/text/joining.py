"""Joins words into a text as their script writes them, with a space between two words or with none."""

from collections.abc import Sequence

import regex

from lm.text.languages import language_code
from lm.text.scripts import UNSPACED

_CLINGS_TO_PREVIOUS = regex.compile(
    r"[%\u2026\p{Pe}\p{Terminal_Punctuation}]\p{P}*|n['\u2019]t\p{P}*|['\u2019](s|d|m|ll|re|ve)\p{P}*", regex.IGNORECASE
)
_CLINGS_TO_NEXT = regex.compile(r"[\u00a1\u00bf$\u00a3\p{Ps}]+|([cdjlmnst]|\p{L}*qu)['\u2019]", regex.IGNORECASE)
_SPACED_IN_FRENCH = set(";:!?%\u00ab\u00bb")
_WIDE = regex.compile(r"[\p{East_Asian_Width=W}\p{East_Asian_Width=F}]")
_QUOTES = regex.compile(r"\p{Quotation_Mark}+")
_EDGE_QUOTE = regex.compile(r"(?<!\w)\p{Quotation_Mark}|\p{Quotation_Mark}(?!\w)")
_SINGLE_QUOTES = "'\u2018\u2019\u201a\u2039\u203a"
_ALWAYS_CLOSING = "\u201d\u2019"


def spaces_between(words: Sequence[str], language: str) -> list[bool]:
    """Returns for each word whether a space goes before it. A punctuation mark may be a word of its own."""
    is_french = language_code(language) == "fr"
    open_quotes: set[bool] = set()  # holds True while a single quote is open, and False while a double quote is
    spaces = []
    previous = ""
    previous_opens = False
    for word in words:
        is_clitic = _CLINGS_TO_PREVIOUS.fullmatch(word) is not None
        opens = not is_clitic and _follow_quotes(word, previous, open_quotes)
        is_quote = _QUOTES.fullmatch(word) is not None
        closes = not opens if is_quote else is_clitic
        if not previous or _writes_no_space(previous[-1], word[0]):
            spaces.append(False)
        elif is_french and (word in _SPACED_IN_FRENCH or previous == "\u00ab"):
            spaces.append(True)
        else:
            spaces.append(not (closes or previous_opens))
        previous = word
        previous_opens = opens if is_quote else _CLINGS_TO_NEXT.fullmatch(word) is not None
    return spaces


def _follow_quotes(word: str, previous: str, open_quotes: set[bool]) -> bool:
    """Updates `open_quotes` for the word's quotation marks, and returns whether the last of them opens a quotation."""
    opens = False
    for match in _EDGE_QUOTE.finditer(word):
        is_single = match[0] in _SINGLE_QUOTES
        is_possessive = is_single and previous.endswith("s") and word == "'"
        ends_word = word[: match.start()].strip("([") != "" and not word[match.end() :][:1].isalnum()
        opens = not (is_single in open_quotes or match[0] in _ALWAYS_CLOSING or is_possessive or ends_word)
        if opens:
            open_quotes.add(is_single)
        else:
            open_quotes.discard(is_single)
    return opens


def _writes_no_space(last: str, first: str) -> bool:
    """Returns whether no space goes between a word that ends in `last` and one that starts with `first`.

    Chinese and Japanese have no space even next to digits and Latin letters. Thai has one there.
    """
    unspaced = [character for character in (last, first) if UNSPACED.match(character)]
    return len(unspaced) == 2 or any(map(_WIDE.match, unspaced))
