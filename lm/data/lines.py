"""Cuts a text into lines that are each read alone, and puts lines of similar length into batches."""

import itertools
import math
from collections.abc import Iterator

import numpy as np
import torch

from lm.data.answers import Text
from lm.data.batches import EVALUATION_TOKENS, PADDING, LineCounts, Window
from lm.data.vocabulary import EOS_ID

_NO_LINE = -1  # the line number given to a batch column that holds only padding
_SLACK = 16  # A batch's lines are at most twice as long as its shortest, plus this many tokens.
_MOST_FILLED_STEPS = 256
_MOST_EVALUATED_LINES = 128


class Lines:
    """Indexes a text's lines. If the text has answers, a line ends at its last one, and lines with none are dropped."""

    def __init__(self, text: Text) -> None:
        self._ids = np.asarray(text.ids)
        self._answers = text.answers
        ends = np.union1d(np.flatnonzero(self._ids == EOS_ID) + 1, [len(self._ids)])
        self._starts = np.concatenate([[0], ends[:-1]])
        self.lengths = ends - self._starts
        self.counted = self.lengths
        if text.answers is not None:
            places = np.flatnonzero(text.answers)
            before_end = np.searchsorted(places, ends)
            counted = np.diff(before_end, prepend=0)
            self._starts = self._starts[counted > 0]
            self.lengths = places[before_end[counted > 0] - 1] + 1 - self._starts
            self.counted = counted[counted > 0]

    def __len__(self) -> int:
        return len(self.lengths)

    def window(self, numbers: np.ndarray, first: int, last: int) -> Window:
        """Returns a window with a column for each line in `numbers`, from step `first` up to step `last`."""
        steps = np.arange(first, last)[:, None]
        places = self._starts[numbers] + steps
        counts = real = self.reaches(numbers, steps)
        if self._answers is not None:
            counts = real & self._answers.take(places, mode="clip")
        inputs = np.where(real & (steps > 0), self._ids.take(places - 1, mode="clip"), EOS_ID)
        targets = np.where(counts, self._ids.take(places, mode="clip"), PADDING)
        tensors = [torch.from_numpy(each.astype(np.int64)) for each in (inputs, targets)]
        return Window(tensors[0], tensors[1], not counts.all(), first == 0, self._answers is not None)

    def reaches(self, numbers: np.ndarray, steps: np.ndarray) -> np.ndarray:
        reached: np.ndarray = (steps < self.lengths[numbers]) & (numbers != _NO_LINE)
        return reached


class LineBatches:
    """Groups lines into training batches. Every epoch has the same batch shapes, but shuffles the lines and batches."""

    def __init__(self, lines: Lines, batch_size: int, seed: int) -> None:
        self.lines = lines
        self._batch_size = batch_size
        self._seed = seed
        self._sorted_lengths = np.sort(lines.lengths)
        self._edges = [0]
        while (first := self._edges[-1]) < len(lines):
            similar = np.searchsorted(self._sorted_lengths, 2 * self._sorted_lengths[first] + _SLACK, side="right")
            self._edges.append(min(first + batch_size, int(similar)))
        self._usual_counted = float(lines.counted.sum()) / max(len(self), 1)

    def __len__(self) -> int:
        return len(self._edges) - 1

    def of_epoch(self, epoch: int) -> list[np.ndarray]:
        """Returns the line numbers of each batch. They depend only on the seed and the epoch."""
        generator = np.random.default_rng([self._seed, epoch])
        shuffled = generator.permutation(len(self.lines))
        by_length = shuffled[np.argsort(self.lines.lengths[shuffled], kind="stable")]
        return [by_length[self._edges[batch] : self._edges[batch + 1]] for batch in generator.permutation(len(self))]

    def _width(self, lines: int, steps: int, processes: int) -> int:
        """Returns how many columns a batch has over all processes, including those that are only padding.

        A batch of short lines is padded to the full batch size. That costs little, and makes its dropout masks the same
        for any number of processes.
        """
        return self._batch_size if steps <= _MOST_FILLED_STEPS else processes * math.ceil(lines / processes)

    def largest(self, processes: int) -> tuple[int, int]:
        """Returns the shape of the batch that needs the most memory, as (steps, lines per process)."""
        steps = [int(self._sorted_lengths[stop - 1]) for stop in self._edges[1:]]
        shapes = zip(steps, np.diff(self._edges).tolist(), strict=True)
        return max(
            ((steps, self._width(lines, steps, processes) // processes) for steps, lines in shapes), key=math.prod
        )

    def window(self, numbers: np.ndarray, rank: int, processes: int) -> Window:
        """Returns one process's share of a batch."""
        steps = int(self.lines.lengths[numbers].max())
        tokens = int(self.lines.lengths[numbers].sum())
        counted = int(self.lines.counted[numbers].sum())
        width = self._width(len(numbers), steps, processes)
        own = np.concatenate([numbers, np.full(width - len(numbers), _NO_LINE)]).reshape(processes, -1)[rank]
        window = self.lines.window(own, 0, steps)
        places = real = None
        if counted < steps * width:
            places = (window.targets.flatten() != PADDING).nonzero()[:, 0]
            real = torch.from_numpy(self.lines.reaches(own, np.arange(steps)[:, None]))
        counts = LineCounts(
            len(numbers), tokens, counted, self._usual_counted, self._batch_size, processes, places, real
        )
        return window._replace(padded=places is not None, counts=counts)


class LineWindows:
    """Yields windows that cover every line once, for a validation or a test.

    The processes share out the lines, and all get the same number of windows. Lines of similar length are batched
    together, and a very long line takes several windows. With `in_order`, lines come one by one in the text's order.
    """

    def __init__(self, text: Text, rank: int = 0, ranks: int = 1, in_order: bool = False) -> None:
        self._lines = Lines(text)
        self._rank = rank
        self._ranks = ranks
        groups = list(np.arange(len(self._lines))[:, None]) if in_order else self._by_length()
        self._parts = [
            (numbers, first, min(first + EVALUATION_TOKENS, int(self._lines.lengths[numbers[0]])))
            for numbers in groups
            for first in range(0, self._lines.lengths[numbers[0]], EVALUATION_TOKENS)
        ]

    def _by_length(self) -> list[np.ndarray]:
        """Groups the lines by length, with each group's longest line first.

        The groups are shuffled, so that an evaluation that stops early still sees a mix of lengths.
        """
        order = np.argsort(-self._lines.lengths, kind="stable")
        edges = [0]
        while edges[-1] < len(order):
            longest = self._lines.lengths[order[edges[-1]]]
            edges.append(edges[-1] + min(max(1, EVALUATION_TOKENS // longest), _MOST_EVALUATED_LINES))
        groups = [order[first:stop] for first, stop in itertools.pairwise(edges)]
        return [groups[number] for number in np.random.default_rng(0).permutation(len(groups))]

    def __len__(self) -> int:
        return len(self._parts)

    def __iter__(self) -> Iterator[Window]:
        for numbers, first, last in self._parts:
            yield self._lines.window(numbers[self._rank :: self._ranks], first, last)

    def tokens_in(self, windows: int) -> int:
        """Returns how many tokens count in the first `windows`, over all processes."""
        return sum(int((self._lines.window(*part).targets != PADDING).sum()) for part in self._parts[:windows])
