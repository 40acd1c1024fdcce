"""Measures how much of a held-out text also occurs in training, as whole lines or as runs (character n-grams)."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lm.data.fingerprints import RUN, Likeness

COMPARING = "Looking for copies"  # the title of the progress bar
# A run that occurs this often in the deduplicated training text is a stock phrase, and not a sign of copying.
_STOCK_RUNS = 3
_BLOCK = 1 << 15  # in characters; a block's fingerprints fit in the CPU's cache
_FILTER_BITS_TO_SPARE = 4


class Overlap(NamedTuple):
    """Counts, for each line of a held-out text, its essential characters and how many of them training has too."""

    sizes: np.ndarray
    in_runs: np.ndarray
    copied: np.ndarray  # those of `in_runs` that are not stock phrases
    is_whole: np.ndarray  # whether training has the whole line

    def share(self, shortest_line: int = 0) -> float:
        """Returns the share of the text that also occurs in training.

        A line shorter than `shortest_line` does not count as a whole line. Only the runs that cover it count.
        """
        trained = np.where(self.is_whole & (self.sizes >= shortest_line), self.sizes, self.in_runs)
        return float(trained.sum() / max(self.sizes.sum(), 1))


def find_overlaps(
    likeness: Likeness, training: Iterable[str], training_lines: np.ndarray, held_out: Sequence[Iterable[Sequence[str]]]
) -> list[Overlap]:
    """Finds the runs and the whole lines that each held-out text shares with training.

    `training` comes in pieces, with the fingerprints of its lines. A held-out text comes in batches of lines.
    """
    texts = [[line for lines in text for line in likeness.essentials(lines)] for text in held_out]
    runs = [likeness.runs_held_out("".join(lines)) for lines in texts]
    wanted, places_of_runs = np.unique(np.concatenate([hashes for _, hashes in runs]), return_inverse=True)
    times_trained = np.zeros(len(wanted), np.int64)
    for places in _places_of_runs(likeness, training, wanted):
        np.add.at(times_trained, places, 1)
    times_by_text = np.split(times_trained[places_of_runs], np.cumsum([len(starts) for starts, _ in runs[:-1]]))

    known_lines = np.sort(training_lines)
    overlaps = []
    for lines, (starts, _), times in zip(texts, runs, times_by_text, strict=True):
        sizes = np.array([len(line) for line in lines], np.int64)
        is_whole = _are_among(likeness.fingerprints(lines), known_lines)
        in_runs = _covered(starts[times > 0], np.cumsum(sizes))
        copied = _covered(starts[(times > 0) & (times < _STOCK_RUNS)], np.cumsum(sizes))
        overlaps.append(Overlap(sizes, in_runs, copied, is_whole))
    return overlaps


def _are_among(values: np.ndarray, ordered: np.ndarray) -> np.ndarray:
    """Returns whether each value is in the sorted array `ordered`. `np.isin` takes seconds over millions of lines."""
    return np.asarray(np.searchsorted(ordered, values, "left") < np.searchsorted(ordered, values, "right"))


def _places_of_runs(likeness: Likeness, text: Iterable[str], wanted: np.ndarray) -> Iterator[np.ndarray]:
    """Yields, for each piece of `text`, the indices in the sorted `wanted` of the runs that the piece has."""
    bits = len(wanted).bit_length() + _FILTER_BITS_TO_SPARE
    shift = np.uint64(64 - bits)
    # This filter rules out most runs, and is far quicker than a binary search.
    may_be_wanted = np.zeros(1 << bits, bool)
    may_be_wanted[wanted >> shift] = True
    before = ""
    for piece in text:
        stretch = before + "".join(likeness.essentials([piece]))
        before = stretch[1 - RUN :]
        candidates = []
        for first in range(0, len(stretch) + 1, _BLOCK):
            hashes = likeness.runs_of_training(stretch[first : first + _BLOCK + RUN - 1])
            candidates.append(hashes[may_be_wanted.take((hashes >> shift).view(np.int64))])
        found = np.sort(np.concatenate(candidates))  # The binary search is quicker on sorted values.
        places = np.minimum(np.searchsorted(wanted, found), len(wanted) - 1)
        yield places[wanted[places] == found]


def _covered(starts: np.ndarray, line_ends: np.ndarray) -> np.ndarray:
    """Returns how many characters of each line lie within a run. `starts` holds the start of each run, in order."""
    starts = np.concatenate([[-RUN], starts])  # so that every line ends after some run has begun
    # Each run is cut off where the next begins, so that no character counts twice.
    lengths = np.minimum(np.diff(starts, append=np.iinfo(np.int32).max + starts[-1]), RUN)
    last = np.searchsorted(starts, line_ends, side="right") - 1
    before_end = (np.cumsum(lengths) - lengths)[last] + np.minimum(line_ends - starts[last], lengths[last])
    return np.diff(before_end, prepend=RUN)
