"""An interpolated modified Kneser-Ney model (Chen and Goodman 1998), as sorted arrays.

A stream is an array of symbols in which 0 ends each line. Its first symbol is only read, and each line starts afresh
from the 0 before it. An n-gram's key is the number of its first n - 1 symbols, times the alphabet, plus its last.
"""

from typing import NamedTuple

import numpy as np

END = 0
_ABSENT = -1
_USUAL_DISCOUNTS = (0.5, 1.0, 1.5)  # for text too small to estimate them from


class _Order(NamedTuple):
    keys: np.ndarray  # sorted; an n-gram's number is its place here
    own: np.ndarray  # each n-gram's discounted probability
    left_over: np.ndarray  # what each context passes on to the order below


class KneserNey:
    def __init__(self, stream: np.ndarray, alphabet: int, order: int) -> None:
        self.alphabet = alphabet
        self.order = order
        self._orders: list[_Order] = []
        stream = np.asarray(stream, np.int64)
        keys = np.arange(alphabet)
        numbers = stream  # the number of the n-gram that ends at each position
        contexts = 1
        places = np.argsort(stream.astype(np.min_scalar_type(alphabet)), kind="stable")  # ordered by `numbers`
        for length in range(1, order):
            longer = self._longer_keys(stream, numbers, length)
            longer_keys, longer_numbers, places = _number(longer, places[places < len(stream) - 1] + 1)
            counts = _continuation_counts(numbers, longer_numbers, len(keys), len(longer_keys))
            self._orders.append(self._estimate(keys, counts, contexts))
            contexts = len(keys)
            keys = longer_keys
            numbers = longer_numbers
        counts = np.bincount(numbers[1:][numbers[1:] != _ABSENT], minlength=len(keys))
        self._orders.append(self._estimate(keys, counts, contexts))

    def _longer_keys(self, stream: np.ndarray, numbers: np.ndarray, length: int) -> np.ndarray:
        """Returns the key of the n-gram of `length` + 1 symbols that ends at each position.

        The key is _ABSENT where the line does not have so many symbols.
        """
        reaches = numbers[:-1] != _ABSENT
        if length > 1:
            reaches &= stream[:-1] != END
        keys = np.where(reaches, numbers[:-1] * self.alphabet + stream[1:], _ABSENT)
        return np.concatenate([[_ABSENT], keys])

    def _estimate(self, keys: np.ndarray, counts: np.ndarray, contexts: int) -> _Order:
        context = keys // self.alphabet
        discounts = _discounts(counts)[np.minimum(counts, 3)]
        totals = np.bincount(context, counts, contexts)
        taken = np.bincount(context, discounts, contexts)
        left_over = np.divide(taken, totals, out=np.ones(contexts), where=totals > 0)
        return _Order(keys, (counts - discounts) / np.maximum(totals[context], 1), left_over)

    def probabilities(self, stream: np.ndarray) -> np.ndarray:
        """Returns the probability of each symbol of `stream` after the first."""
        stream = np.asarray(stream, np.int64)
        single = self._orders[0]
        result = single.own[stream] + single.left_over[0] / self.alphabet
        numbers = stream
        for length, order in enumerate(self._orders[1:], start=1):
            keys = self._longer_keys(stream, numbers, length)
            has_context = keys != _ABSENT
            result[has_context] *= order.left_over[keys[has_context] // self.alphabet]
            numbers = _look_up(order.keys, keys)
            is_seen = numbers != _ABSENT
            result[is_seen] += order.own[numbers[is_seen]]
        return np.asarray(result[1:])


def _number(keys: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the distinct keys, each position's number among them, and the positions that have a key, by number.

    `places` come ordered by their contexts. That leaves little to sort.
    """
    present = keys[places]
    places = places[present != _ABSENT]
    present = present[present != _ABSENT]
    order = np.argsort(present, kind="stable")
    present = present[order]
    places = places[order]
    is_new = np.diff(present, prepend=_ABSENT) > 0
    numbers = np.full(len(keys), _ABSENT)
    numbers[places] = np.cumsum(is_new) - 1
    return present[is_new], numbers, places


def _look_up(known: np.ndarray, keys: np.ndarray) -> np.ndarray:
    if not len(known):
        return np.full(len(keys), _ABSENT)
    places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return np.where(known[places] == keys, places, _ABSENT)


def _continuation_counts(numbers: np.ndarray, longer_numbers: np.ndarray, size: int, longer_size: int) -> np.ndarray:
    """Counts the different symbols that come before each n-gram. One that starts a line keeps its plain count."""
    numbers = numbers[1:]
    longer_numbers = longer_numbers[1:]
    is_extended = longer_numbers != _ABSENT
    suffixes = np.empty(longer_size, np.int64)
    suffixes[longer_numbers[is_extended]] = numbers[is_extended]
    at_line_start = numbers[~is_extended & (numbers != _ABSENT)]
    return np.bincount(suffixes, minlength=size) + np.bincount(at_line_start, minlength=size)


def _discounts(counts: np.ndarray) -> np.ndarray:
    """Returns the discounts for n-grams that have a count of 0, 1, 2, and 3 or more."""
    how_many = np.bincount(np.minimum(counts, 5), minlength=6)
    if how_many[1:5].all():
        scale = how_many[1] / (how_many[1] + 2 * how_many[2])
        estimates = [count - (count + 1) * scale * how_many[count + 1] / how_many[count] for count in (1, 2, 3)]
        if min(estimates) > 0:
            return np.array([0, *estimates])
    return np.array([0, *_USUAL_DISCOUNTS])
