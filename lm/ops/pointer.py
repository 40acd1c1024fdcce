"""The pointer's softmax over earlier positions and a sentinel, reduced to the two figures that a target's loss needs.

`pointed` runs the CPU kernel where that applies. `scores_of` and `_pointed_by_tensors` are its plain twin.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library
from lm.kernels.checks import check_tensor
from lm.ops.first_order import first_order_only

_NO_SCORE = -1e30  # finite, since a softmax over nothing but minus infinity has no gradient


class Choices(NamedTuple):
    """Holds what each step of a window can point to."""

    queries: Tensor  # [steps, batch, key size]
    sentinel: Tensor  # [steps, batch]: its score
    keys: Tensor  # [batch, positions, key size]
    newest_keys: Tensor | None  # the last of `keys` as a tensor of their own, if no others need a gradient
    offsets: Tensor  # [positions, steps]: added to the scores; minus infinity where a step cannot see a position
    reached: Tensor  # [batch, positions]: 1, or 0 before the start of the text
    followers: Tensor  # [batch, positions]: the word after each


def scores_of(choices: Choices) -> Tensor:
    """Returns the score of each position, and then the sentinel's: [steps, batch, positions + 1]."""
    products = choices.queries.transpose(0, 1) @ choices.keys.transpose(1, 2)
    scores = products.transpose(0, 1) + choices.offsets.T[:, None] + choices.reached.log()
    return torch.cat([scores, choices.sentinel[..., None].to(scores.dtype)], dim=2)


def _pointed_by_tensors(choices: Choices, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_shares = scores_of(choices).log_softmax(2)
    of_positions, of_sentinel = log_shares[..., :-1], log_shares[..., -1]
    is_match = choices.followers == targets[..., None]
    of_matches = of_positions.where(is_match, _NO_SCORE).clamp(min=_NO_SCORE).logsumexp(2)
    return -of_sentinel, of_matches - of_sentinel


def _checked_fields(choices: Choices, targets: Tensor) -> abi.Fields:
    """Returns the fields of `Pointer` in csrc/abi.h that the kernels only read."""
    steps, batch, key_size = choices.queries.shape
    positions = len(choices.offsets)
    fields: abi.Fields = {"steps": steps, "batch": batch, "positions": positions, "key_size": key_size}
    given = choices._asdict() | {"targets": targets}
    shapes = {
        "queries": (steps, batch, key_size),
        "sentinel": (steps, batch),
        "targets": (steps, batch),
        "keys": (batch, positions, key_size),
        "offsets": (positions, steps),
        "reached": (batch, positions),
        "followers": (batch, positions),
    }
    for name, shape in shapes.items():
        check_tensor(name, given[name], shape, None, targets.device)
        fields[name] = given[name].detach().contiguous()
    return fields | {"precision": abi.precision_of(choices.keys)}


class _Pointed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, queries: Tensor, sentinel: Tensor, newest_keys: Tensor, offsets: Tensor, fields: abi.Fields
    ) -> tuple[Tensor, Tensor]:
        """Runs the kernel on `fields`. The four tensors are there already, and are passed for autograd to see."""
        shape = (fields["batch"], fields["positions"], fields["steps"])
        sentinel_losses, log_odds, totals, matching = (sentinel.new_empty(sentinel.shape) for _ in range(4))
        fields = fields | {"exponentials": buffers.empty(shape, queries), "totals": totals, "matching": matching}
        abi.save_for_backward(ctx, fields)
        ctx.shapes = [tensor.shape for tensor in (queries, sentinel, newest_keys, offsets)]
        results = {"sentinel_losses": sentinel_losses, "log_odds": log_odds}
        library.call_on_cpu("pointer_forward", "Pointer", fields | results)
        return sentinel_losses, log_odds

    @staticmethod
    @first_order_only
    def backward(ctx: Any, d_sentinel_losses: Tensor, d_log_odds: Tensor) -> tuple[Tensor | None, ...]:
        d_queries, d_sentinel, d_newest_keys, d_offsets = (buffers.empty(shape, d_log_odds) for shape in ctx.shapes)
        fields = {
            "d_sentinel_losses": d_sentinel_losses.contiguous(),
            "d_log_odds": d_log_odds.contiguous(),
            "d_queries": d_queries,
            "d_sentinel": d_sentinel,
            "newest": d_newest_keys.shape[1],
            "d_newest_keys": d_newest_keys,
            "d_offsets": d_offsets,
        }
        library.call_on_cpu("pointer_backward", "Pointer", abi.saved_fields(ctx) | fields)
        return d_queries, d_sentinel, d_newest_keys, d_offsets, None


def pointed(choices: Choices, targets: Tensor, fused: bool) -> tuple[Tensor, Tensor]:
    """Returns two figures [steps, batch] for the targets.

    The first is minus the log of the sentinel's share. The second is the log of the odds, against the sentinel, of the
    positions that the target followed.
    """
    if not fused or not library.cpu_kernels_take(choices.queries):
        return _pointed_by_tensors(choices, targets)
    keys = choices.keys if choices.newest_keys is None else choices.newest_keys
    fields = _checked_fields(choices, targets)
    result: tuple[Tensor, Tensor] = _Pointed.apply(choices.queries, choices.sentinel, keys, choices.offsets, fields)
    return result
