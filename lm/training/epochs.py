"""Cuts each training epoch into windows, either from parallel streams of tokens or from batches of lines."""

import functools

import numpy as np
import torch

from lm.data.batches import Streams, Window, stream_offsets, window_edges
from lm.data.corpus import Corpus
from lm.data.lines import LineBatches, Lines
from lm.system.errors import UserError
from lm.training.config import Config
from lm.training.loaders import TrainingWindows


class StreamEpochs:
    def __init__(self, config: Config, corpus: Corpus) -> None:
        self._recipe = config.model
        self._seed = config.generator_seed
        self._ids = corpus.ids["train"]
        self._steps = len(self._ids) // config.model.batch_size
        self._streams: Streams | None = None
        self.differ = config.model.vary_bptt or config.model.rotate  # whether each epoch has its own windows
        self.window_tokens = config.model.batch_size * config.model.bptt

    def _edges(self, epoch: int) -> list[int]:
        return window_edges(self._steps, self._recipe.bptt, self._recipe.vary_bptt, self._seed, epoch)

    def count(self, epoch: int) -> int:
        return len(self._edges(epoch)) - 1

    def tokens_in(self, epoch: int, windows: int) -> int:
        return self._edges(epoch)[windows] * self._recipe.batch_size

    def windows(self, epoch: int, place: tuple[int, int], device: torch.device, limit: int | float) -> TrainingWindows:
        """Returns an epoch's windows for one process.

        `place` is its rank and the world size. `limit` is the Trainer's `limit_train_batches`.
        """
        if self._streams is None or self._recipe.rotate:
            self._streams = Streams(self._ids, self._recipe.batch_size, *place, offsets=self._offsets(epoch, limit))
            self._streams.keep_on(device)
        edges = self._edges(epoch)
        return TrainingWindows(functools.partial(_between, self._streams, edges), len(edges) - 1)

    def _offsets(self, epoch: int, limit: int | float) -> np.ndarray | None:
        if not self._recipe.rotate:
            return None
        read = min(self._steps, limit * self._recipe.bptt) if isinstance(limit, int) else int(limit * self._steps)
        return stream_offsets(self._steps, self._recipe.batch_size, self._seed, epoch * read)


def _between(streams: Streams, edges: list[int], number: int) -> Window:
    return streams.window(edges[number], edges[number + 1])


class LineEpochs:
    """Cuts each epoch into batches of whole lines. It has the same methods as `StreamEpochs`."""

    differ = True

    def __init__(self, config: Config, corpus: Corpus) -> None:
        self.batches = LineBatches(Lines(corpus.text("train")), config.model.batch_size, config.generator_seed)
        self.window_tokens = max(1, round(self.batches.lines.lengths.sum() / max(len(self.batches), 1)))

    def count(self, epoch: int) -> int:
        return len(self.batches)

    def tokens_in(self, epoch: int, windows: int) -> int:
        return sum(int(self.batches.lines.lengths[numbers].sum()) for numbers in self.batches.of_epoch(epoch)[:windows])

    def windows(self, epoch: int, place: tuple[int, int], device: torch.device, limit: int | float) -> TrainingWindows:
        return TrainingWindows(functools.partial(self._window, self.batches.of_epoch(epoch), place), len(self.batches))

    def _window(self, batches: list[np.ndarray], place: tuple[int, int], number: int) -> Window:
        return self.batches.window(batches[number], *place)


def epochs_of(config: Config, corpus: Corpus) -> StreamEpochs | LineEpochs:
    return LineEpochs(config, corpus) if config.data.by_line else StreamEpochs(config, corpus)


def check_batches(config: Config, corpus: Corpus, processes: int) -> None:
    batches = config.model
    if batches.batch_size % processes:
        raise UserError(
            f"model.batch_size={batches.batch_size} does not divide among {processes} processes; "
            f"use a multiple of {processes}"
        )
    sizes = {split: len(ids) for split, ids in corpus.ids.items()}
    found = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
    more = "add text" if config.data.fraction == 1 else "raise data.fraction"
    if config.data.by_line:
        if not all(sizes.values()) or not all(answers.any() for answers in corpus.answers.values()):
            raise UserError(f"too little text ({found} tokens): each split needs a line to score; {more}")
    elif sizes["train"] < (needed := batches.batch_size * batches.bptt) or not all(sizes.values()):
        raise UserError(
            f"too little text ({found} tokens): training needs at least {needed:,} tokens "
            f"(model.batch_size x model.bptt) and the other splits 1; {more}, or lower those"
        )
