"""Attention over a window, from the projected queries, keys and values to their mixture.

`attend` runs the CPU kernel where that applies. `_attend_by_tensors` is its plain twin, on PyTorch's own attention.
"""

import contextlib
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from lm.kernels import abi, buffers, library
from lm.kernels.checks import check_tensor
from lm.ops.first_order import first_order_only


class Window(NamedTuple):
    """Holds what one call attends over. Each step sees itself, and as many positions before it as `old_keys` has."""

    projected: Tensor  # [steps, batch, 3, heads, width]: the queries, the keys and the values
    sharpness: Tensor  # [heads]: the factor of a query's products with the keys
    slopes: Tensor  # [heads]: what a score loses for each position of distance
    cos: Tensor  # [batch, steps, width / 2]: of the angles by which queries and keys are turned
    sin: Tensor
    old_keys: Tensor  # [batch, heads, earlier positions, width]
    old_values: Tensor
    reached: Tensor  # [batch, earlier positions]: 1, or 0 before the start of the text


def attend(window: Window, fused: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the mixed values [steps, batch, heads x width], and the keys and the values of all positions."""
    has_history = window.old_keys.requires_grad or window.old_values.requires_grad
    if not fused or has_history or not library.cpu_kernels_take(window.projected):
        return _attend_by_tensors(window)
    result: tuple[Tensor, Tensor, Tensor] = _Attend.apply(window.projected, window.sharpness, _checked_fields(window))
    return result


def _attend_by_tensors(window: Window) -> tuple[Tensor, Tensor, Tensor]:
    queries, keys, values = window.projected.permute(2, 1, 3, 0, 4).unbind(0)  # each [batch, heads, steps, width]
    queries = _turned(queries, window) * window.sharpness[:, None, None]
    keys = torch.cat([window.old_keys, _turned(keys, window)], dim=2)
    values = torch.cat([window.old_values, values], dim=2)
    unreached = F.pad(window.reached.log(), (0, len(window.projected)))
    mask = _penalties(window) + unreached[:, None, None]  # [batch, heads, steps, positions]
    with _with_sound_kernels(queries):
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=1.0)
    return mixed.permute(2, 0, 1, 3).flatten(2), keys, values


def _with_sound_kernels(queries: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which torch's attention avoids kernels that are wrong or slow.

    Where none is to be avoided the context does nothing, because a tracer must not see either setting.
    """
    if queries.is_cuda:  # cuDNN's kernel gives NaN gradients at some lengths in torch 2.11 to 2.13.
        return sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    if torch.is_autocast_enabled("cpu"):  # The backward pass is several times as slow in bfloat16.
        return torch.autocast("cpu", enabled=False)
    return contextlib.nullcontext()


def _turned(vectors: Tensor, window: Window) -> Tensor:
    first, second = F.layer_norm(vectors, [window.old_keys.shape[3]]).chunk(2, dim=3)
    cos, sin = window.cos[:, None], window.sin[:, None]
    return torch.cat([first * cos - second * sin, first * sin + second * cos], dim=3)


def _penalties(window: Window) -> Tensor:
    """Returns what distance adds to each score, [heads, steps, positions]: minus infinity outside the window."""
    earlier = window.old_keys.shape[2]
    places = torch.arange(earlier + len(window.projected), device=window.slopes.device)
    distances = places[earlier:, None] - places
    is_outside = (distances < 0) | (distances > earlier)
    return (-window.slopes[:, None, None] * distances).masked_fill(is_outside, -torch.inf)


def _checked_fields(window: Window) -> abi.Fields:
    """Returns the fields of `Attention` in csrc/abi.h that the kernels only read."""
    steps, batch, _, heads, width = window.projected.shape
    earlier = window.old_keys.shape[2]
    fields: abi.Fields = {"steps": steps, "batch": batch, "heads": heads, "width": width, "earlier": earlier}
    shapes = {
        "projected": (steps, batch, 3, heads, width),
        "sharpness": (heads,),
        "slopes": (heads,),
        "cos": (batch, steps, width // 2),
        "sin": (batch, steps, width // 2),
        "old_keys": (batch, heads, earlier, width),
        "old_values": (batch, heads, earlier, width),
        "reached": (batch, earlier),
    }
    for name, tensor in window._asdict().items():
        check_tensor(name, tensor, shapes[name], None, window.projected.device)
        fields[name] = tensor.detach().contiguous()
    return fields | {"precision": abi.precision_of(window.projected)}


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, projected: Tensor, sharpness: Tensor, fields: abi.Fields) -> tuple[Tensor, Tensor, Tensor]:
        """Runs the kernel on `fields`. The two tensors are there already, and are passed for autograd to see."""
        steps, batch, _, heads, width = projected.shape
        positions = fields["earlier"] + steps
        mixed = buffers.empty((steps, batch, heads * width), projected)
        keys = buffers.empty((batch, heads, positions, width), projected)
        values = buffers.empty(keys.shape, projected)
        shares = buffers.empty((batch, heads, positions, steps), projected)
        fields = fields | {"keys": keys.detach(), "values": values.detach(), "shares": shares}
        abi.save_for_backward(ctx, fields)
        ctx.set_materialize_grads(False)
        library.call_on_cpu("attention_forward", "Attention", fields | {"mixed": mixed})
        return mixed, keys, values

    @staticmethod
    @first_order_only
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor, Tensor, None]:
        d_mixed, d_keys, d_values = (None if each is None else each.contiguous() for each in upstream)
        fields = abi.saved_fields(ctx)
        projected = fields["projected"]
        steps, batch, _, heads, width = projected.shape
        gradients = {
            "d_mixed": projected.new_zeros(steps, batch, heads * width) if d_mixed is None else d_mixed,
            "d_keys": d_keys,
            "d_values": d_values,
        }
        d_projected = buffers.empty(projected.shape, projected)
        d_sharpness = projected.new_empty(batch, heads)
        wanted = {"d_projected": d_projected, "d_sharpness": d_sharpness}
        library.call_on_cpu("attention_backward", "Attention", fields | gradients | wanted)
        return d_projected, d_sharpness.sum(0), None
