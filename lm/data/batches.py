"""Cuts a split into contiguous streams, and the streams into windows."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.vocabulary import EOS_ID

PADDING = -100  # replaces a target that is left out of the loss; torch's own losses ignore this value
EVALUATION_TOKENS = 2048
_BLOCK_STEPS = 2048
_SAMPLED_STREAMS = 32


class LineCounts(NamedTuple):
    """Describes a training batch of lines. The counts are totals over all processes."""

    lines: int
    tokens: int  # without the padding
    counted: int  # the tokens that count in the loss
    usual_counted: float  # the mean of `counted` over an epoch's batches
    batch_size: int
    processes: int
    places: Tensor | None  # indices of the counted tokens in this process's flattened targets; None if all count
    real: Tensor | None  # [steps, lines], false after a line's end; None whenever `places` is None


class Window(NamedTuple):
    inputs: Tensor  # [steps, streams]
    targets: Tensor
    padded: bool = False  # Some targets may be PADDING.
    starts_afresh: bool = False  # The model starts from its initial state, and not from the previous window's.
    has_answers: bool = False
    counts: LineCounts | None = None  # set only for a training batch of lines

    def tensors(self) -> list[Tensor]:
        of_lines = [] if self.counts is None else [self.counts.places, self.counts.real]
        return [self.inputs, self.targets, *(tensor for tensor in of_lines if tensor is not None)]

    def with_tensors(self, change: Callable[[Tensor], Tensor]) -> "Window":
        inputs, targets, *of_lines = map(change, self.tensors())
        counts = self.counts._replace(places=of_lines[0], real=of_lines[1]) if self.counts and of_lines else self.counts
        return self._replace(inputs=inputs, targets=targets, counts=counts)

    def to(self, device: torch.device) -> "Window":
        return self.with_tensors(lambda tensor: tensor.to(device))

    def shape(self) -> tuple[object, ...]:
        """Returns what must be equal for two windows to share a recorded step: the counts and the tensors' shapes."""
        counts = self.counts and self.counts._replace(places=None, real=None)
        return counts, *(tensor.shape for tensor in self.tensors())

    def sizes(self, processes: int) -> tuple[int, int]:
        """Returns how many tokens all processes read in a training window, and how many of those count in the loss."""
        if self.counts is None:
            return self.targets.numel() * processes, self.targets.numel() * processes
        return self.counts.tokens, self.counts.counted


class Streams:
    """Cuts `ids` into `count` streams that lie end to end, and holds share number `part` of `parts` of them.

    Stream 0 starts by predicting the first token after <eos>. Training leaves out the last few
    tokens so that the streams are equally long; `every_token` pads the shorter streams instead.
    With `offsets`, each of the `count` streams starts that far in, and goes round from its end to its beginning.
    """

    def __init__(
        self,
        ids: np.ndarray,
        count: int,
        part: int = 0,
        parts: int = 1,
        every_token: bool = False,
        offsets: np.ndarray | None = None,
    ) -> None:
        self._ids = np.asarray(ids)
        length, extra = divmod(len(ids), count)
        lengths = np.full(count, length)
        if every_token:
            lengths[:extra] += 1
        starts = np.cumsum(lengths) - lengths
        mine = slice(part * count // parts, (part + 1) * count // parts)
        self._starts = starts[mine]
        self._lengths = lengths[mine]
        self._offsets = None if offsets is None else offsets[mine]
        self.steps = int(self._lengths.max(initial=0))
        self.width = len(self._lengths)
        self._shortest = int(self._lengths.min(initial=self.steps))
        # Steps _first - 1 onwards, cut from the ids: a block at a time on a CPU, all of them on a GPU.
        self._first = 0
        self._block = torch.empty(0, self.width, dtype=torch.int64)

    def _rows(self, first: int, last: int) -> Tensor:
        steps = np.arange(first - 1, last)[:, None]
        if self._offsets is not None:
            steps = (steps + self._offsets) % self._lengths
        positions = self._starts + steps
        rows = np.where(positions < 0, EOS_ID, self._ids.take(positions, mode="clip"))
        return torch.from_numpy(rows.astype(np.int64))

    def keep_on(self, device: torch.device) -> None:
        """Copies the streams to a GPU once. On a CPU they stay memory-mapped."""
        if device.type == "cpu" or not self.steps:
            return
        blocks = []
        for first in range(0, self.steps, _BLOCK_STEPS):
            rows = self._rows(first, min(first + _BLOCK_STEPS, self.steps))
            if first:
                rows = rows[1:]  # the block before ends with this row
            blocks.append(rows.to(device, torch.int32))
        self._first = 0
        self._block = torch.cat(blocks)

    def window(self, first: int, last: int) -> Window:
        if first < self._first or last - self._first >= self._block.shape[0]:
            self._block = self._rows(first, max(last, first + _BLOCK_STEPS))
            self._first = first
        rows = self._block[first - self._first : last - self._first + 1].long()
        if last <= self._shortest:
            return Window(rows[:-1], rows[1:])
        ended = torch.from_numpy(np.arange(first, last)[:, None] >= self._lengths).to(rows.device)
        return Window(rows[:-1], rows[1:].masked_fill(ended, PADDING), padded=True)

    def windows(self, steps: int | None = None) -> Iterator[Window]:
        """Yields all the windows in order, by default with a length that suits evaluation."""
        steps = steps or max(1, EVALUATION_TOKENS // max(self.width, 1))
        for first in range(0, self.steps, steps):
            yield self.window(first, min(first + steps, self.steps))


def sample_window(ids: np.ndarray) -> Window:
    """Returns one window of about two thousand tokens, whose streams come from all over the text."""
    streams = Streams(ids, min(_SAMPLED_STREAMS, len(ids)))
    return next(streams.windows())


def unbroken_windows(blocks: Iterable[np.ndarray], steps: int = EVALUATION_TOKENS) -> Iterator[Window]:
    """Yields the windows of one stream whose ids arrive in blocks. Where the blocks end does not affect them."""
    pending = np.array([EOS_ID], np.int64)
    for block in blocks:
        for first in range(0, len(block), steps):
            pending = np.concatenate([pending, block[first : first + steps]])
            if len(pending) > steps:
                yield _single_window(pending[: steps + 1])
                pending = pending[steps:]
    if len(pending) > 1:
        yield _single_window(pending)


def _single_window(ids: np.ndarray) -> Window:
    rows = torch.from_numpy(ids)[:, None]
    return Window(rows[:-1], rows[1:])


def window_edges(steps: int, bptt: int, vary: bool, seed: int, epoch: int) -> list[int]:
    """Returns the step at which each of an epoch's windows begins, followed by the step at which the last ends.

    Varying lengths follow Merity et al.: normal with deviation 5 around bptt, or one time in
    twenty around half of it. They depend on the seed and the epoch alone, so resuming finds them.
    """
    if not vary:
        return [*range(0, steps, bptt), steps]
    generator = np.random.default_rng([seed, epoch])
    shortest = min(5, bptt)
    edges = [0]
    while edges[-1] < steps:
        centre = bptt if generator.random() < 0.95 else bptt / 2
        length = max(shortest, int(generator.normal(centre, 5)))
        edges.append(min(steps, edges[-1] + length))
    return edges


def stream_offsets(steps: int, count: int, seed: int, steps_read: int) -> np.ndarray:
    """Returns where each stream of `steps` steps starts, after earlier epochs have read `steps_read` steps.

    Each pass over the text draws new places (Press 2019). After an epoch that was cut short, the pass goes on.
    """
    passes, position = divmod(steps_read, steps)
    apart_from_edges = 1
    return np.random.default_rng([seed, passes, apart_from_edges]).integers(steps, size=count) + position
