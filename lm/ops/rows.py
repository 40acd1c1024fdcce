"""Gradients that touch only some rows of a [vocabulary, width] matrix."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def row_gradient(rows: Tensor, values: Tensor, shape: torch.Size, sparse: bool) -> Tensor:
    """The gradient with values[i] added to row rows[i]. Rows may repeat."""
    if sparse:
        return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
    return values.new_zeros(shape).index_add_(0, rows, values)


class _SparseEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor) -> Tensor:
        ctx.ids = ids.flatten()
        ctx.shape = weight.shape
        return F.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor]:
        # A copy: the update merges repeated rows in place.
        values = upstream.reshape(-1, ctx.shape[1]).clone()
        return None, row_gradient(ctx.ids, values, ctx.shape, sparse=True)


def embed(ids: Tensor, weight: Tensor, sparse: bool) -> Tensor:
    return _SparseEmbedding.apply(ids, weight) if sparse else F.embedding(ids, weight)
