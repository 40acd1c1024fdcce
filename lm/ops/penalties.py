"""The activation penalties of Merity et al. (2017), on a layer's output [steps, batch, width].

Their gradients are written out, because autograd's take twice the passes and a new buffer for each.
"""

from typing import Any

import torch
from torch import Tensor

from lm.kernels import buffers


def _sum_of_squares(x: Tensor) -> Tensor:
    with torch.autocast(x.device.type, enabled=False):
        return torch.dot(x.flatten(), x.flatten())


class _MeanSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return _sum_of_squares(x) / x.numel()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        return torch.mul(x, upstream * (2 / x.numel()), out=buffers.empty(x.shape, x))


class _MeanSquareChange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        changes = buffers.empty((len(x) + 1, *x.shape[1:]), x)  # with zeros before the first step and after the last
        changes[:: len(x)].zero_()
        inner = torch.sub(x[1:], x[:-1], out=changes[1:-1])
        ctx.save_for_backward(changes)
        ctx.count = max(inner.numel(), 1)
        return _sum_of_squares(inner) / ctx.count

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        (changes,) = ctx.saved_tensors
        into_step = changes[:-1]
        out_of_step = changes[1:]
        d_x = torch.sub(into_step, out_of_step, out=buffers.empty(into_step.shape, into_step))
        return d_x.mul_(upstream * (2 / ctx.count))


def mean_square(x: Tensor) -> Tensor:
    return _MeanSquare.apply(x)


def mean_square_change(x: Tensor) -> Tensor:
    """Returns the mean square of x's change from each step to the next, or zero for a single step."""
    return _MeanSquareChange.apply(x)
