"""Computes the perplexity of a text: as one stream by any of the methods of evaluation, or line by line."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from lm.data.answers import Text
from lm.data.batches import Window, unbroken_windows
from lm.data.lines import LineWindows
from lm.data.vocabulary import UNK_ID
from lm.inference.methods.tuning import Method, static_method
from lm.model.ensemble import Predictor
from lm.model.perplexity import known_perplexity, perplexity
from lm.model.totals import LossTotal, Sums
from lm.system import progress
from lm.system.errors import UserError


@dataclass
class Evaluation:
    """Holds a model's metrics on one text. `settings` has the values that were tuned on validation for `method`."""

    ppl: float
    tokens: int
    oov: int  # tokens that the model reads as <unk>
    oov_rate: float
    method: str  # static, ngram_alone, or those of cache, dynamic and ngram that it uses, joined by +
    settings: dict[str, float] = field(default_factory=dict)  # as tuned on validation
    known_ppl: float | None = None  # of the tokens other than <unk>
    bits_per_byte: float | None = None  # with unknown words spelled
    bits_per_character: float | None = None  # for a model of characters
    accuracy: float | None = None  # for a model of answers, whose other figures are of the answers too


def evaluate_lines(model: Predictor, text: Text) -> Evaluation:
    """Evaluates the network on each line alone."""
    if not len(text.ids):
        raise UserError("the text is empty; give one with some words in it")
    windows = LineWindows(text)
    total = LossTotal(model.device)
    with progress.task("Evaluating", len(windows)) as task:
        for window in windows:
            total.read(model, window)
            task.update()
    sums = Sums(*total.sums.tolist())
    tokens, unknown = int(sums.tokens), int(sums.unknown)
    return Evaluation(sums.ppl, tokens, unknown, unknown / tokens, "static", {}, sums.known_ppl, accuracy=sums.accuracy)


def evaluate(model: Predictor, blocks: Iterable[np.ndarray]) -> Evaluation:
    """Evaluates the network alone on a stream, given as blocks of ids."""
    return evaluate_method(blocks, "static", static_method(model))


def evaluate_method(blocks: Iterable[np.ndarray], name: str, method: Method) -> Evaluation:
    unknown_masks: deque[Tensor] = deque()  # of the windows whose losses are still to come

    def counted(windows: Iterable[Window]) -> Iterator[Window]:
        for window in windows:
            unknown_masks.append(window.targets.flatten() == UNK_ID)
            yield window

    losses = method.losses(counted(unbroken_windows(blocks, method.window_tokens)))
    total = 0.0
    tokens = 0
    unknown_loss = 0.0
    unknown = 0
    size = sum(map(len, blocks)) if isinstance(blocks, list) else None
    with progress.task(f"Evaluating ({name})", size, " tokens") as task:
        for part in losses:
            total += float(part.sum(dtype=torch.float64))
            tokens += len(part)
            of_unknown = part.flatten().cpu()[unknown_masks.popleft()]
            unknown_loss += float(of_unknown.sum(dtype=torch.float64))
            unknown += len(of_unknown)
            task.update(len(part))
    if not tokens:
        raise UserError("the text is empty; give one with some words in it")
    known_ppl = known_perplexity(total, tokens, unknown_loss, unknown)
    return Evaluation(perplexity(total, tokens), tokens, unknown, unknown / tokens, name, method.settings, known_ppl)
