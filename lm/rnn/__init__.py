"""Recurrent layers for any cell, with swappable backends. This package depends on torch alone."""

from lm.rnn.backends import BACKENDS
from lm.rnn.cell import LSTMCell
from lm.rnn.definition import define_cell
from lm.rnn.layers import GRU, LSTM, Recurrent
from lm.rnn.matrix import matrix_scan
from lm.system.errors import BackendError, CellError

__all__ = [
    "BACKENDS",
    "GRU",
    "LSTM",
    "BackendError",
    "CellError",
    "LSTMCell",
    "Recurrent",
    "define_cell",
    "matrix_scan",
]
