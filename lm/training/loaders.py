"""The windows of each split, as the sized iterables that Lightning takes for data loaders."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from lm.data.answers import Text
from lm.data.batches import EVALUATION_TOKENS, Streams, Window, unbroken_windows
from lm.data.lines import LineWindows

VALIDATION_STREAMS = 20
_TOKENS_FOR_A_STREAM = 500
_VALIDATION_STEPS = EVALUATION_TOKENS // VALIDATION_STREAMS


class TrainingWindows:
    """Yields one epoch's windows. Lightning saves and restores the position, so a run can resume in mid-epoch."""

    def __init__(self, window_at: Callable[[int], Window], count: int) -> None:
        self._window_at = window_at
        self._count = count
        self._next = 0
        self._resume_at = 0

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Window]:
        # Not a generator itself: a pass that is begun and never read must use up the resumed position too.
        self._next = self._resume_at
        self._resume_at = 0
        return self._windows(self._next)

    def _windows(self, start: int) -> Iterator[Window]:
        for number in range(start, self._count):
            self._next += 1
            yield self._window_at(number)

    def state_dict(self) -> dict[str, int]:
        return {"window": self._next}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._resume_at = state["window"]


class ValidationWindows:
    """Yields every token, in a few streams for speed. Each process has its own streams, and as many windows."""

    def __init__(self, ids: np.ndarray, rank: int, ranks: int) -> None:
        count = max(1, min(VALIDATION_STREAMS, len(ids) // _TOKENS_FOR_A_STREAM))
        self.streams = Streams(ids, count, rank, ranks, every_token=True)
        self._steps = math.ceil(len(ids) / count)
        self._all_streams = count
        self._tokens = len(ids)

    def tokens_in(self, windows: int) -> int:
        """Returns how many tokens the first `windows` have, over all processes."""
        return min(self._tokens, windows * _VALIDATION_STEPS * self._all_streams)

    def __len__(self) -> int:
        return math.ceil(self._steps / _VALIDATION_STEPS)

    def __iter__(self) -> Iterator[Window]:
        for first in range(0, self._steps, _VALIDATION_STEPS):
            yield self.streams.window(first, min(first + _VALIDATION_STEPS, self._steps))


class UnbrokenWindows:
    """Yields every token as one stream, which each process reads whole."""

    def __init__(self, ids: np.ndarray) -> None:
        self._ids = ids

    def __len__(self) -> int:
        return math.ceil(len(self._ids) / EVALUATION_TOKENS)

    def __iter__(self) -> Iterator[Window]:
        return unbroken_windows([self._ids])


def validation_windows(text: Text, by_line: bool, rank: int = 0, ranks: int = 1) -> ValidationWindows | LineWindows:
    return LineWindows(text, rank, ranks) if by_line else ValidationWindows(text.ids, rank, ranks)
