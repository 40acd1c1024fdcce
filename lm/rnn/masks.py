"""Random masks that depend on the seed and the shape alone, so every backend sees the same ones.

torch's CPU generator is serial and slow. There, a mask takes one draw from it, and each element is
decided by a hash of that draw plus the element's position. The fused kernels apply such a mask in
one pass, without storing it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library, watching

_RANGE = 1 << 32


class _Draw(NamedTuple):
    """The numbers that determine one mask.

    Element [row, column] is chosen if the hash of first + row * row_stride + column is below threshold.
    """

    first: Tensor  # a tensor, because a tracer would treat a Python number as a constant
    row_stride: int
    threshold: int


def _signed(value: int) -> int:
    return (value + _RANGE // 2) % _RANGE - _RANGE // 2


def _hash(counters: Tensor) -> Tensor:
    """Hashes int32 counters in place, with wrapping: a golden-ratio step, then MurmurHash3's two mixing rounds."""
    h = counters.mul_(_signed(0x9E3779B1))
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        low_bits = (1 << (32 - shift)) - 1  # int32 shifts its sign in, and the hash wants zeros
        h.bitwise_xor_((h >> shift).bitwise_and_(low_bits))
        h.mul_(_signed(factor))
    return h


def _chosen_by(draw: _Draw, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    steps, batch, width = shape
    starts = (draw.first + torch.arange(steps) * draw.row_stride).to(torch.int32)
    counters = starts[:, None] + torch.arange(batch * width, dtype=torch.int32)
    return (_hash(counters) < draw.threshold).to(dtype).view(steps, batch, width)


def _uses_hash(like: Tensor) -> bool:
    return like.is_cpu and not torch.compiler.is_compiling()


@dataclass(frozen=True)
class Masks:
    """Masks for part `part` of a batch that is cut into `parts` equal parts.

    A part gets its own columns of the whole batch's mask, so several processes with one seed train
    as one process would.
    """

    part: int = 0
    parts: int = 1

    def _draw(self, columns: int, chance: float, locked: bool = False) -> _Draw:
        first = torch.randint(_RANGE, ())
        if self.part:
            first += self.part * columns
        row_stride = 0 if locked else self.parts * columns
        unsigned_threshold = min(round(chance * _RANGE), _RANGE - 1)
        return _Draw(first, row_stride, threshold=unsigned_threshold - _RANGE // 2)

    def chosen(self, shape: Sequence[int], chance: float, like: Tensor) -> Tensor:
        """Draws a mask whose elements are 1 with probability `chance`, and otherwise 0.

        The mask has `shape` = [steps, batch, width] and the dtype of `like`.
        """
        steps, batch, width = shape
        if not _uses_hash(like):
            whole = torch.rand(steps, batch * self.parts, width, device=like.device)
            own = whole[:, self.part * batch : (self.part + 1) * batch]
            return own.lt_(chance).to(like.dtype)
        return _chosen_by(self._draw(batch * width, chance), shape, like.dtype)

    def dropout(self, x: Tensor, rate: float, locked: bool = False, fused: bool = False) -> Tensor:
        """Applies dropout to x [steps, batch, width]. `locked` uses one mask for all steps."""
        if rate == 0 or x.numel() == 0:
            return x
        scale = 1 / (1 - rate) if rate < 1 else 0.0
        if fused and library.cpu_kernels_take(x):
            draw = self._draw(x.shape[1] * x.shape[2], 1 - rate, locked)
            return _FusedDropout.apply(x, draw, scale)
        steps = 1 if locked else x.shape[0]
        kept = self.chosen((steps, *x.shape[1:]), 1 - rate, x)
        return x * kept.mul_(scale)


def drop_weights(weight: Tensor, rate: float, fused: bool = False) -> Tensor:
    """Applies dropout to a matrix, with the same mask in every process."""
    return Masks().dropout(weight.unsqueeze(0), rate, fused=fused).squeeze(0)


class _FusedDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, draw: _Draw, scale: float) -> Tensor:
        ctx.draw = draw
        ctx.scale = scale
        y = buffers.empty(x.shape, x)
        struct = abi.pack(
            "Dropout",
            x.device,
            x=x.contiguous(),
            y=y,
            scale=scale,
            rows=x.shape[0],
            columns=x.shape[1] * x.shape[2],
            first=draw.first,
            row_stride=draw.row_stride,
            threshold=draw.threshold,
        )
        library.library_for(x.device).call("dropout", struct, x.device)
        return y

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        if watching.is_watched(upstream):
            return upstream * _chosen_by(ctx.draw, upstream.shape, upstream.dtype).mul_(ctx.scale), None, None
        return _FusedDropout.apply(upstream, ctx.draw, ctx.scale), None, None
