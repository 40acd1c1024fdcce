"""Turns the scores of tokens into scores of the space-separated words that a reader saw."""

import bisect
import difflib
import re
from dataclasses import dataclass

from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS
from lm.inference.score import LineScore


@dataclass
class AlignedWord:
    index: int  # in its line, from 1
    word: str  # as written
    surprisal: float = 0.0  # bits, summed over the word's tokens
    oov: bool = False  # whether any of the word's tokens is unknown


def align(score: LineScore, tokenizer: Tokenizer) -> list[AlignedWord]:
    """Returns the surprisal of each written word, and then of <eos>. Together they sum to the line's surprisal.

    A piece that starts a word also says that the word before has ended, and that part of its surprisal goes to the word
    before (Pimentel and Meister 2024; Oh and Schuler 2024). Otherwise the probability of "walk" would include that of
    "walked".
    """
    written = score.text.split()
    words = [AlignedWord(index, word) for index, word in enumerate([*written, EOS], start=1)]
    spans = tokenizer.spans(score.text)
    if spans is None:
        owners = _owners_by_matching([token.word for token in score.words[:-1]], written, tokenizer)
    else:
        word_ends = [word.end() for word in re.finditer(r"\S+", score.text)]
        owners = [min(bisect.bisect_right(word_ends, start), len(written) - 1) for start, _ in spans]
    previous = None
    for token, of_break, owner in zip(score.words, score.break_surprisals, [*owners, len(written)], strict=True):
        moved = 0.0
        if previous is not None and owner != previous:
            moved = min(of_break, token.surprisal)  # only rounding can make of_break the larger
            words[previous].surprisal += moved
        words[owner].surprisal += token.surprisal - moved
        words[owner].oov |= token.oov
        previous = owner
    return words


def _owners_by_matching(tokens: list[str], written: list[str], tokenizer: Tokenizer) -> list[int]:
    """Returns the index of the written word that each token belongs to, for a tokenizer that gives no spans.

    The tokenizer may cut a word differently alone and in a line, so the two sequences of tokens are matched by a diff.
    """
    alone = [(token, owner) for owner, word in enumerate(written) for token in tokenizer.words(word)]
    expected = [token for token, _ in alone]
    expected_owners = [owner for _, owner in alone]
    if expected == tokens:
        return expected_owners
    owners = []
    for _, first, last, start, stop in difflib.SequenceMatcher(None, expected, tokens, autojunk=False).get_opcodes():
        candidates = expected_owners[first:last] or expected_owners[:first][-1:] or [0]
        owners += [candidates[min(place, len(candidates) - 1)] for place in range(stop - start)]
    return owners
