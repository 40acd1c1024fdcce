"""Recurrent layers with swappable backends. This package depends on torch alone."""

from lm.rnn.backends import BACKENDS
from lm.rnn.cell import LSTMCell
from lm.rnn.layers import GRU, LSTM
from lm.system.errors import BackendError

__all__ = ["BACKENDS", "GRU", "LSTM", "BackendError", "LSTMCell"]
