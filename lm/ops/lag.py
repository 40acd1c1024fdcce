"""Lets the rows of a [vocabulary, width] matrix miss the optimizer's steps until they are read.

A row that is caught up has the very bits that it would have had from taking each step in its time.
"""

import ctypes

import torch
from torch import Tensor

from lm.kernels import abi, library

_KEPT_STEPS = 256  # each row is caught up at least this often
_FLOATS_IN_A_RULE = 16
_CPU = torch.device("cpu")


class Lag:
    """Keeps count of what each row has missed. `Lag` in csrc/abi.h describes the arrays.

    `state` has the matrix's `mean`, `variance` and `average`, or those of them that the optimizer keeps.
    """

    def __init__(self, weight: Tensor, state: dict[str, Tensor]) -> None:
        rows, width = weight.shape
        self._lag = abi.pack(
            "Lag",
            _CPU,
            kept_steps=_KEPT_STEPS,
            steps=torch.zeros(1, dtype=torch.int64),
            row_steps=torch.zeros(rows, dtype=torch.int64),
            rules=torch.empty(_KEPT_STEPS, _FLOATS_IN_A_RULE, dtype=torch.float32),
        )
        self.address = ctypes.addressof(self._lag)
        self._parameter = abi.pack("Parameter", _CPU, rows=rows, width=width, weight=weight, **state, lag=self.address)

    def catch_up(self, rows: Tensor | None = None) -> None:
        """Gives these rows, or all of them, the steps that they have missed."""
        fields = {
            "parameter": ctypes.addressof(self._parameter),
            "rows": None if rows is None else rows.contiguous(),
            "count": 0 if rows is None else rows.numel(),
        }
        library.call_on_cpu("catch_up", "CatchUp", fields)
