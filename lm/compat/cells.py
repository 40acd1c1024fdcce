"""The first release named its two cells by `kind`, and wrote their equations out."""

import functools
from typing import Any

from torch import Tensor

from lm.rnn import activations
from lm.rnn.base import CELLS_WITH_ACTIVATIONS
from lm.rnn.definition import DefinedCell

CELLS = ("lstm", "gru")
GATES = {"lstm": 4, "gru": 3}
ACTIVATIONS = tuple(activations.ACTIVATIONS)


class Cell:
    """Gives the defined cell with these options. It is a class because pickled layers name it."""

    def __new__(cls, kind: str, gate_activation: str = "sigmoid", cell_activation: str = "tanh") -> Any:
        return CELLS_WITH_ACTIVATIONS[kind](gate_activation, cell_activation)


@functools.cache
def _options_of(cell: DefinedCell) -> tuple[str, str, str]:
    for kind, cell_with in CELLS_WITH_ACTIVATIONS.items():
        for gate in ACTIVATIONS:
            for squash in ACTIVATIONS:
                if cell_with(gate, squash).equations == cell.equations:
                    return kind, gate, squash
    raise AttributeError(f"{cell.name} is neither an LSTM nor a GRU")


def kind_of(cell: DefinedCell) -> str:
    return _options_of(cell)[0]


def gate_activation_of(cell: DefinedCell) -> str:
    return _options_of(cell)[1]


def cell_activation_of(cell: DefinedCell) -> str:
    return _options_of(cell)[2]


def step(
    cell: DefinedCell, from_x: Tensor, from_h: Tensor, h: Tensor, c: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    state = (h,) if c is None else (h, c)
    new = cell(from_x.chunk(cell.gates, dim=1), from_h.chunk(cell.gates, dim=1), state, ())
    return new[0], None if c is None else new[1]
