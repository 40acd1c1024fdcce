"""Recognises text that occurs twice, whatever its spacing, case and punctuation."""

import hashlib
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

STOCK_PHRASE_BYTES = 20  # a line with fewer essential bytes recurs by chance
RUN_BYTES = 40  # about nine words of English

_INESSENTIAL_ASCII = b" \t\v\f\r\x1c\x1d\x1e\x1f'\"`-_"
_INESSENTIAL = re.compile(
    r"[\x85\xa0\xab\xbb\u1680\u2000-\u200a\u2010-\u201f\u2028\u2029\u202f\u2039\u203a\u205f\u3000]"
)
_PUNCTUATION = string.punctuation.encode()
_STOCK_RUNS = 3  # a run that distinct training text has so often is a stock phrase, and no sign of a copy
_WORD_BYTES = 8
_ODD = np.uint64(0x9E3779B97F4A7C15)
_SAMPLED_BITS = 3  # one run in eight is looked at
_FILTER_BITS = 24


def essentials(lines: Sequence[str]) -> list[bytes]:
    """Returns each line's essential bytes, by which lines are compared: no case, spacing or punctuation.

    They do not depend on the tokenizer, so all tokenizers get the same split.
    """
    if not lines:
        return []
    text = "\n".join(lines).casefold()
    if not text.isascii():
        text = _INESSENTIAL.sub("", text)
    punctuated = text.encode().translate(None, _INESSENTIAL_ASCII)
    pairs = zip(punctuated.translate(None, _PUNCTUATION).split(b"\n"), punctuated.split(b"\n"), strict=True)
    return [bare if 2 * len(bare) >= len(whole) else whole for bare, whole in pairs]  # a text may be all symbols


def fingerprints_of(lines: Iterable[bytes]) -> np.ndarray:
    return np.frombuffer(b"".join([hashlib.blake2b(line, digest_size=8).digest() for line in lines]), "<u8")


def combined(*parts: np.ndarray) -> np.ndarray:
    """Combines arrays of fingerprints into one, element by element. The result depends on the order of `parts`."""
    result = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        result = (result ^ part) * _ODD
        result ^= result >> np.uint64(29)
    return result


def _sampled_runs(text: bytes) -> tuple[np.ndarray, np.ndarray]:
    """Returns the starts and fingerprints of a sample of the runs of RUN_BYTES bytes in `text`.

    A run's content decides whether it is sampled, so a copy of the text has the same sample.
    """
    count = len(text) - RUN_BYTES + 1
    if count <= 0:
        return np.zeros(0, np.int64), np.zeros(0, np.uint64)
    words = np.ndarray(len(text) - _WORD_BYTES + 1, "<u8", text, strides=(1,))  # one starts at every byte
    starts = np.flatnonzero(words[:count] * _ODD >> np.uint64(64 - _SAMPLED_BITS) == 0)
    return starts, combined(*(words[starts + offset] for offset in range(0, RUN_BYTES, _WORD_BYTES)))


class Overlap(NamedTuple):
    """Counts, for each line of a held-out text, its essential bytes and how many of them training has too."""

    sizes: np.ndarray
    trained: np.ndarray
    copied: np.ndarray  # those of `trained` that are not stock phrases

    def share(self) -> float:
        return float(self.trained.sum() / max(self.sizes.sum(), 1))


def find_overlaps(
    training: Iterable[str], training_lines: np.ndarray, held_out: Sequence[Iterable[Sequence[str]]]
) -> list[Overlap]:
    """Finds the runs and the whole lines that each held-out text shares with training.

    `training` comes in pieces, with the fingerprints of its lines. A held-out text comes in batches of lines.
    """
    texts = [[line for lines in text for line in essentials(lines)] for text in held_out]
    runs = [_sampled_runs(b"".join(lines)) for lines in texts]
    wanted = np.unique(np.concatenate([fingerprints for _, fingerprints in runs]))
    times_trained = np.zeros(len(wanted), np.int64)
    for places in _places_of_runs(training, wanted):
        np.add.at(times_trained, places, 1)

    overlaps = []
    for lines, (starts, fingerprints) in zip(texts, runs, strict=True):
        sizes = np.array([len(line) for line in lines], np.int64)
        times = times_trained[np.searchsorted(wanted, fingerprints)]
        is_copy = (sizes >= STOCK_PHRASE_BYTES) & np.isin(fingerprints_of(lines), training_lines)
        trained = _covered_bytes(starts[times > 0], np.cumsum(sizes))
        copied = _covered_bytes(starts[(times > 0) & (times < _STOCK_RUNS)], np.cumsum(sizes))
        overlaps.append(Overlap(sizes, np.where(is_copy, sizes, trained), copied))
    return overlaps


def _places_of_runs(text: Iterable[str], wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Yields, for each piece of `text`, the indices in the sorted `wanted` of the runs that the piece has."""
    shift = np.uint64(64 - _FILTER_BITS)
    may_be_wanted = np.zeros(1 << _FILTER_BITS, bool)  # far quicker than a search, and it rules out most
    may_be_wanted[wanted >> shift] = True
    before = b""
    for piece in text:
        stretch = before + b"".join(essentials([piece]))
        before = stretch[1 - RUN_BYTES :]
        _, found = _sampled_runs(stretch)
        found = found[may_be_wanted[found >> shift]]
        places = np.minimum(np.searchsorted(wanted, found), len(wanted) - 1)
        yield places[wanted[places] == found]


def _covered_bytes(starts: np.ndarray, line_ends: np.ndarray) -> np.ndarray:
    """Returns how many bytes of each line lie within a run. `starts` holds the start of each run, in order."""
    starts = np.concatenate([[-RUN_BYTES], starts])  # so that every line ends after some run has begun
    lengths = np.minimum(np.diff(starts, append=np.iinfo(np.int32).max + starts[-1]), RUN_BYTES)  # up to the next
    last = np.searchsorted(starts, line_ends, side="right") - 1
    before_end = (np.cumsum(lengths) - lengths)[last] + np.minimum(line_ends - starts[last], lengths[last])
    return np.diff(before_end, prepend=RUN_BYTES)
