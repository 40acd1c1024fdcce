"""Scores lines, each from the same starting state, in batches of similar length."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.vocabulary import EOS, EOS_ID, UNK_ID
from lm.model import Features, State
from lm.model.ensemble import Predictor

_WINDOW_TOKENS = 4096  # a longer batch is read a window at a time

IdScorer = Callable[[list[list[int]]], list[np.ndarray]]  # like `score_ids`


class WordScore(NamedTuple):
    """Holds one token's scores, in bits. `entropy` is that of the model's prediction before the token."""

    word: str
    surprisal: float
    entropy: float
    oov: bool


@dataclass(eq=False)
class LineScore:
    """Holds one line's score. `logprob` is a natural logarithm. It and `tokens` include the line's `<eos>`."""

    text: str
    logprob: float
    tokens: int
    oov: int
    _words: list[str]
    _ids: list[int]
    _nats: np.ndarray  # as `score_ids` gives them

    @cached_property
    def words(self) -> list[WordScore]:
        """The scores of each token, with `<eos>` last."""
        surprisals, entropies = (self._nats[:2] / math.log(2)).tolist()
        rows = zip([*self._words, EOS], surprisals, entropies, self._ids, strict=True)
        return [WordScore(word, surprisal, entropy, index == UNK_ID) for word, surprisal, entropy, index in rows]

    @property
    def break_surprisals(self) -> list[float]:
        """The part of each token's surprisal, in bits, that says only that the word before it has ended.

        The values are zeros unless the line was scored with `word_starts`.
        """
        return list(self._nats[2] / math.log(2)) if len(self._nats) > 2 else [0.0] * len(self._ids)

    def __repr__(self) -> str:
        return f"LineScore(text={self.text!r}, logprob={self.logprob:.4f}, tokens={self.tokens}, oov={self.oov})"


class Context(NamedTuple):
    """Holds what the model has read before a line: the last word, and the state before that word."""

    word: int = EOS_ID
    state: State | None = None  # of one stream, before it has read `word`


NO_CONTEXT = Context()


@torch.no_grad()
def read_context(model: Predictor, ids: list[int]) -> Context:
    *before, last = [EOS_ID, *ids]
    state = None
    for first in range(0, len(before), _WINDOW_TOKENS):
        window = torch.tensor(before[first : first + _WINDOW_TOKENS], device=model.device)
        state = model.read(window[:, None], state)
    return Context(last, state)


def score_and_go_on(
    model: Predictor, ids: list[int], context: Context, word_starts: Tensor | None = None
) -> tuple[np.ndarray, Context]:
    """Scores one line as `score_ids` does, and also returns the context for a line that continues it."""
    scores = _room_for(ids, word_starts)
    state = _score_batch(model, [ids], [scores], context, word_starts)
    return scores, Context(ids[-1], state)


def score_ids(
    model: Predictor,
    lines: Sequence[list[int]],
    batch_size: int,
    context: Context = NO_CONTEXT,
    word_starts: Tensor | None = None,
    entropy: bool = True,
) -> list[np.ndarray]:
    """Returns the surprisals and entropies of each line of ids, in nats: float64 [2, tokens].

    `word_starts` marks the pieces that can start a word. A third row then has, for each such piece, the surprisal of
    there being any of them in its place. Without `entropy` the entropies are NaN.
    """
    order = sorted(range(len(lines)), key=lambda index: -len(lines[index]))
    scores = [_room_for(line, word_starts) for line in lines]
    for first in range(0, len(order), batch_size):
        batch = order[first : first + batch_size]
        _score_batch(model, [lines[i] for i in batch], [scores[i] for i in batch], context, word_starts, entropy)
    return scores


def _room_for(ids: list[int], word_starts: Tensor | None) -> np.ndarray:
    return np.empty((2 if word_starts is None else 3, len(ids)))


def _break_losses(model: Predictor, features: Features, targets: Tensor, word_starts: Tensor) -> Tensor:
    of_any_start = [part[..., word_starts].logsumexp(-1) for part in model.predictions(features)]
    return torch.where(word_starts[targets], -torch.cat(of_any_start), 0)


@torch.no_grad()
def _score_batch(
    model: Predictor,
    lines: list[list[int]],
    scores: list[np.ndarray],
    context: Context,
    word_starts: Tensor | None,
    entropy: bool = True,
) -> State | None:
    """Writes the scores of a batch of lines into `scores`, and returns the state after the last window.

    The lines must be ordered from the longest, so that the unfinished ones are always the first.
    """
    state = None if context.state is None else [part.repeat_interleave(len(lines), dim=0) for part in context.state]
    start = 0
    longest = len(lines[0])
    while start < longest:
        unfinished = [line for line in lines if len(line) > start]
        count = len(unfinished)
        steps = min(max(1, _WINDOW_TOKENS // count), longest - start)
        lengths = [min(steps, len(line) - start) for line in unfinished]
        ids = _window_ids(unfinished, start, steps, context.word).to(model.device)
        if state is not None:
            state = [part[:count] for part in state]
        features = model(ids[:, :-1].T, state)  # padding comes last, and no layer sees later words

        live = (torch.arange(steps)[:, None] < torch.tensor(lengths)).to(model.device)  # [steps, lines]
        targets = ids[:, 1:].T
        figures, state = model.token_scores(features, targets, live, entropy)
        if not entropy:
            figures = torch.stack([figures, torch.full_like(figures, math.nan)], dim=2)  # [steps, lines, kinds]
        if word_starts is not None:
            figures = torch.cat([figures, _break_losses(model, features, targets, word_starts)[..., None]], dim=2)
        values = figures.transpose(0, 1)[live.T].T.cpu().numpy()  # [kinds, tokens], line after line
        by_line = np.split(values, np.cumsum(lengths)[:-1], axis=1)
        for score, part in zip(scores, by_line, strict=False):
            score[:, start : start + part.shape[1]] = part
        start += steps
    return state


def _window_ids(lines: list[list[int]], start: int, steps: int, before_lines: int) -> torch.Tensor:
    """Returns ids [lines, steps + 1]: the word before `start`, then the words to predict, padded with <eos>."""
    rows = np.full((len(lines), steps + 1), EOS_ID, np.int64)
    for row, line in zip(rows, lines, strict=True):
        row[0] = line[start - 1] if start else before_lines
        targets = line[start : start + steps]
        row[1 : len(targets) + 1] = targets
    return torch.from_numpy(rows)
