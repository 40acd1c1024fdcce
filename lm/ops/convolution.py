"""The short causal convolution and SiLU of Mamba and DeltaNet, as a CPU kernel and in plain tensor operations."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lm.kernels import abi, buffers, library
from lm.kernels.checks import check_tensor
from lm.ops.first_order import first_order_only

TAPS = 4


def convolve(x: Tensor, earlier: Tensor, taps: Tensor, bias: Tensor | None, fused: bool) -> tuple[Tensor, Tensor]:
    """Returns the SiLU of a weighted sum of each channel's last TAPS inputs, and `earlier` for the next window.

    x is [steps, batch, channels]. `earlier` is [batch, TAPS - 1, channels], and holds the inputs before x. `taps` is
    [TAPS, channels]. Both have the oldest step first.
    """
    x = x.to(earlier.dtype)
    steps, batch, channels = x.shape
    latest = torch.cat([earlier[:, steps:], x[1 - TAPS :].transpose(0, 1)], dim=1)
    if fused and not earlier.requires_grad and library.cpu_kernels_take(x):
        check_tensor("earlier", earlier, (batch, TAPS - 1, channels), None, x.device)
        check_tensor("taps", taps, (TAPS, channels), None, x.device)
        return _Convolution.apply(x, earlier, taps, bias), latest
    inputs = torch.cat([earlier.transpose(0, 1), x])
    total = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
    for first in range(TAPS - 1):
        total = torch.addcmul(total, inputs[first : first + steps], taps[first])
    return F.silu(total), latest


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, earlier: Tensor, taps: Tensor, bias: Tensor | None) -> Tensor:
        fields: abi.Fields = dict(zip(("steps", "batch", "channels"), x.shape, strict=True))
        fields |= {"x": x.contiguous(), "earlier": earlier.contiguous(), "taps": taps, "bias": bias}
        abi.save_for_backward(ctx, fields)
        y = buffers.empty(x.shape, x)
        library.call_on_cpu("short_convolution_forward", "ShortConvolution", fields | {"y": y})
        return y

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
        fields = abi.saved_fields(ctx)
        d_x = buffers.empty(d_y.shape, d_y)
        d_taps = d_y.new_empty(TAPS + 1, fields["channels"])
        gradients = {"d_y": d_y.contiguous(), "d_x": d_x, "d_taps": d_taps}
        library.call_on_cpu("short_convolution_backward", "ShortConvolution", fields | gradients)
        return d_x, None, d_taps[:TAPS], None if fields["bias"] is None else d_taps[TAPS]
