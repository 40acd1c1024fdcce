"""Gradients that touch only some rows of a [vocabulary, width] matrix."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def row_gradient(rows: Tensor, values: Tensor, shape: torch.Size, sparse: bool) -> Tensor:
    """Returns a gradient of `shape` that is zero but for values[i] added to row rows[i]. Rows may repeat."""
    if sparse:
        return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)
    return values.new_zeros(shape).index_add_(0, rows, values)


class _SparseEmbedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, shared: bool) -> Tensor:
        ctx.ids = ids
        ctx.shape = weight.shape
        ctx.shared = shared
        return weight.index_select(0, ids)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[None, Tensor, None]:
        rows, width = upstream.shape
        # torch adds two sparse gradients by concatenating them if one's rows have gaps, and else slowly, row by row.
        gap = 1 if ctx.shared else 0
        values = upstream.new_empty(rows, width + gap)[:, :width]
        values.copy_(upstream)  # the update merges repeated rows in place
        return None, row_gradient(ctx.ids, values, ctx.shape, sparse=True), None


def embed(ids: Tensor, weight: Tensor, sparse: bool, shared: bool = False) -> Tensor:
    """Returns the rows of `weight` for `ids`. With `sparse`, the weight's gradient is a sparse tensor.

    `shared` says that the weight will get a second gradient, from a tied head.
    """
    if not sparse:
        return F.embedding(ids, weight)
    return _SparseEmbedding.apply(ids.flatten(), weight, shared).view(*ids.shape, -1)
