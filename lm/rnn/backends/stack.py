"""Builds a stack of layers from a function that computes one direction of one layer."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from lm.rnn.spec import Result

C = TypeVar("C")  # a kind of cell
D = TypeVar("D")  # its kind of direction

# (cell, x, direction, lengths, reverse) -> (output, h, c)
Scan = Callable[[C, Tensor, D, Tensor | None, bool], tuple[Tensor, Tensor, Tensor | None]]


def run_stack(scan: Scan[C, D], cell: C, x: Tensor, layers: Sequence[Sequence[D]], lengths: Tensor | None) -> Result:
    hs = []
    cs = []
    for layer in layers:
        outputs = []
        for index, direction in enumerate(layer):
            reverse = index == 1
            output, h, c = scan(cell, x, direction, lengths, reverse)
            outputs.append(output)
            hs.append(h)
            if c is not None:
                cs.append(c)
        x = outputs[0] if len(outputs) == 1 else torch.cat(outputs, dim=2)
    return Result(x, hs, cs)
