"""Scores lines that continue one another: each follows the <eos> of the line before, with the state carried on."""

import itertools
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from lm.inference.score import NO_CONTEXT, score_and_go_on, score_ids
from lm.model.ensemble import Predictor


class StoryScorer:
    """Scores lines that are given in order, a batch at a time. A story may go on from one batch into the next."""

    def __init__(self, model: Predictor, batch_size: int, word_starts: Tensor | None = None) -> None:
        """Starts with no context. `word_starts` marks the pieces that can start a word, as for `score_ids`."""
        self._word_starts = word_starts
        self._model = model
        self._batch_size = batch_size
        self._context = NO_CONTEXT

    def score(self, lines: list[list[int]], continues: Sequence[bool]) -> list[np.ndarray]:
        """Returns each line's scores, in the form that `score_ids` gives them.

        `continues` says of each line whether it belongs to the story of the line before.
        """
        stories: list[list[int]] = []
        for ids, goes_on in zip(lines, continues, strict=True):
            if not stories or not goes_on:
                stories.append([])
            stories[-1] += ids
        if not continues[0]:
            self._context = NO_CONTEXT

        # Only the first story can continue the previous batch, and only the last can go on into the next.
        first, *others = stories
        scores = [self._score_on(first)]
        if others:
            scores += score_ids(self._model, others[:-1], self._batch_size, NO_CONTEXT, self._word_starts)
            self._context = NO_CONTEXT
            scores.append(self._score_on(others[-1]))
        line_ends = list(itertools.accumulate(map(len, lines)))
        return np.split(np.concatenate(scores, axis=1), line_ends[:-1], axis=1)

    def _score_on(self, ids: list[int]) -> np.ndarray:
        scores, self._context = score_and_go_on(self._model, ids, self._context, self._word_starts)
        return scores
