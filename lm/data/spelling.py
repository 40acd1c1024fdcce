"""Shares out the probability of <unk> among all the words that a vocabulary lacks, by their bytes."""

import math
from collections.abc import Sequence

import numpy as np

from lm.data.ngram import END, KneserNey

_ORDER = 5
_ALPHABET = 257  # a word's end, and each byte
_MOST_EXAMPLES = 50_000
_WORDS_AT_ONCE = 10_000


def _examples_among(words: Sequence[str]) -> list[str]:
    """Returns an evenly spread sample of `words`, few enough to keep the model small."""
    return list(words[:: max(1, math.ceil(len(words) / _MOST_EXAMPLES))])


class SpellingModel:
    def __init__(self, examples: Sequence[str], known: Sequence[str]) -> None:
        """Learns spelling from `examples`. The `known` words are never spelled, so their share goes to the others."""
        self._bytes = KneserNey(_symbols(_examples_among(examples)), _ALPHABET, _ORDER)
        never_spelled = np.exp(-self._raw_nats(["", *known])).sum()
        self._log_share = math.log1p(-never_spelled)

    def nats(self, words: Sequence[str]) -> np.ndarray:
        """Returns each word's surprisal in nats, given that the word is unknown."""
        return self._raw_nats(words) + self._log_share

    def _raw_nats(self, words: Sequence[str]) -> np.ndarray:
        totals = np.empty(len(words))
        for first in range(0, len(words), _WORDS_AT_ONCE):
            symbols = _symbols(words[first : first + _WORDS_AT_ONCE])
            starts = np.flatnonzero(symbols == END)[:-1]
            nats = -np.log(self._bytes.probabilities(symbols))
            totals[first : first + len(starts)] = np.add.reduceat(nats, starts)
        return totals


def _symbols(words: Sequence[str]) -> np.ndarray:
    spellings = [word.encode(errors="surrogatepass") for word in words]
    symbols = np.frombuffer(b" ".join([b"", *spellings, b""]), np.uint8).astype(np.int64) + 1
    symbols[np.cumsum([0, *(len(spelling) + 1 for spelling in spellings)])] = END
    return symbols
