"""Computes each layer's output for many lines, in batches of similar length."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lm.data.vocabulary import EOS_ID
from lm.model.ensemble import Predictor

_BATCH_TOKENS = 8192
_MOST_LINES = 128


def layer_outputs(model: Predictor, lines: Sequence[list[int]], context: list[int]) -> list[list[Tensor]]:
    """Returns a list for each line, with each layer's output as [tokens, width].

    The model reads <eos> and then `context` before every line.
    """
    before = [EOS_ID, *context]
    waiting = sorted(range(len(lines)), key=lambda number: len(lines[number]))
    outputs: dict[int, list[Tensor]] = {}
    while waiting:
        count = min(max(1, _BATCH_TOKENS // (len(before) + len(lines[waiting[-1]]))), _MOST_LINES, len(waiting))
        batch = [waiting.pop() for _ in range(count)]
        # Every layer is causal, so padding at the end changes nothing.
        ids = pad_sequence([torch.tensor(before + lines[number]) for number in batch])
        layers = model.layer_outputs(ids.to(model.device))
        for column, number in enumerate(batch):
            own = slice(len(before), len(before) + len(lines[number]))
            outputs[number] = [layer[own, column].clone() for layer in layers]
    return [outputs[number] for number in range(len(lines))]
