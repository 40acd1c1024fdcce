"""Turns the scores of tokens into scores of the words as they are written."""

import bisect
import difflib
from collections.abc import Sequence
from dataclasses import dataclass

from lm.data.splitters.base import Span, spans_of
from lm.data.tokenizer import Tokenizer
from lm.data.vocabulary import EOS
from lm.inference.score import LineScore


@dataclass
class AlignedWord:
    index: int  # in its line, from 1
    word: str  # as written
    surprisal: float = 0.0  # bits, summed over the word's tokens
    oov: bool = False  # whether any of the word's tokens is unknown


def align(score: LineScore, tokenizer: Tokenizer, written: Sequence[str] | None = None) -> list[AlignedWord]:
    """Returns the surprisal of each written word, and then of <eos>. Together they sum to the line's surprisal.

    A piece that starts a word also says that the word before has ended, and that part of its surprisal goes to the word
    before (Pimentel and Meister 2024; Oh and Schuler 2024). Otherwise the probability of "walk" would include that of
    "walked". Pass the line's words as `written` if they are not all separated by spaces.
    """
    written = score.text.split() if written is None else written
    words = [AlignedWord(index, word) for index, word in enumerate([*written, EOS], start=1)]
    spans = tokenizer.spans(score.text)
    if spans is None:
        owners = _owners_by_matching([token.word for token in score.words[:-1]], written, tokenizer)
        shares = [{owner: 1.0} for owner in owners]
    else:
        word_spans = spans_of(written, score.text)
        shares = [_shares_of(span, word_spans) for span in spans]
    previous = None
    for token, of_break, own in zip(score.words, score.break_surprisals, [*shares, {len(written): 1.0}], strict=True):
        moved = 0.0
        if previous is not None and min(own) != previous:
            moved = min(of_break, token.surprisal)  # only rounding can make of_break the larger
            words[previous].surprisal += moved
        for owner, share in own.items():
            words[owner].surprisal += share * (token.surprisal - moved)
            words[owner].oov |= token.oov
        previous = max(own)
    return words


def _shares_of(token: Span, words: list[Span]) -> dict[int, float]:
    """Returns the index of each word that the token covers, with its share of the token's characters."""
    start, end = token
    first = min(bisect.bisect_right(words, start, key=lambda word: word[1]), len(words) - 1)
    stop = bisect.bisect_left(words, end, key=lambda word: word[0])
    if stop <= first + 1:
        return {first: 1.0}
    covered = {index: min(end, words[index][1]) - max(start, words[index][0]) for index in range(first, stop)}
    return {index: characters / sum(covered.values()) for index, characters in covered.items()}


def _owners_by_matching(tokens: list[str], written: Sequence[str], tokenizer: Tokenizer) -> list[int]:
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
