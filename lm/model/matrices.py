"""The matrices that the built-in layers and heads are made of."""

import torch
from torch import Tensor, nn

from lm.ops.linear import linear


def uniform(rows: int, columns: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


class Embedding(nn.Module):
    """Holds a row for each word. The network looks the rows up, and a tied head shares them."""

    def __init__(self, vocab_size: int, width: int) -> None:
        super().__init__()
        self.weight = uniform(vocab_size, width, 0.1)

    def forward(self, ids: Tensor) -> Tensor:
        return nn.functional.embedding(ids, self.weight)


class Linear(nn.Module):
    """Multiplies by a matrix, with the backend's product. By default its first weights are within 1 / sqrt(inputs)."""

    def __init__(self, inputs: int, outputs: int, backend: str, bound: float | None = None) -> None:
        super().__init__()
        self.weight = uniform(outputs, inputs, inputs**-0.5 if bound is None else bound)
        self.fused = backend == "fused"

    def forward(self, x: Tensor) -> Tensor:
        if self.fused and x.is_cpu:  # its kernel takes float32, and rounds it itself under autocast
            x = x.to(self.weight.dtype)
        return linear(x, self.weight, self.fused)
