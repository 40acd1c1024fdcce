"""The output layer and its cross-entropy in one operation, which never holds tokens x vocabulary.

The gradients are computed with the loss, a chunk of tokens at a time, while the logits exist.
"""

from typing import Any

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library, products, watching
from lm.kernels.checks import check_tensor
from lm.ops.head_call import HeadCall, new_call
from lm.ops.head_chunks import compute_in_chunks
from lm.ops.rows import row_gradient
from lm.ops.sampling import Candidates


def _takes_torchs_products(dtype: torch.dtype, *sides: int) -> bool:
    return dtype != torch.float16 and products.go_to_torch(dtype, *sides)  # a CPU's softmax reads no float16


def _compute(call: HeadCall, fused: bool) -> None:
    device = call.x.device
    kernels = None
    if fused and call.weight.dtype == torch.float32 and not watching.is_watched(call.x):
        kernels = library.library_for(device)
    tokens, width = call.x.shape
    dtype = abi.PRECISIONS[call.precision]
    if kernels is not None and not kernels.cuda and not _takes_torchs_products(dtype, tokens, width, len(call.offsets)):
        struct = abi.pack("Head", device, **vars(call), tokens=tokens, width=width, candidates=len(call.offsets))
        kernels.call("head", struct, device)
        return
    if call.entropies is not None:  # the kernel between the products computes none
        kernels = None
    with torch.autocast(device.type, enabled=False):
        compute_in_chunks(call, kernels)


def with_extras(losses: Tensor, log_extras: Tensor) -> Tensor:
    """Returns the losses after exp(log_extras) has been added to each probability."""
    return -torch.logaddexp(-losses, log_extras)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        log_extras: Tensor | None,
        targets: Tensor,
        candidates: Candidates | None,
        scale: float,
        fused: bool,
        sparse: bool,
        adversarial: float,
    ) -> Tensor:
        call = new_call(x, weight, bias, targets, candidates)
        call.adversarial = adversarial
        if log_extras is not None:
            check_tensor("log_extras", log_extras, targets.shape, None, weight.device)
            call.log_extras = log_extras.to(weight.dtype).contiguous()
        count = len(call.offsets)
        # With candidates, the gradient has the candidates' rows and then a row for each target.
        rows = count if call.words is None else count + len(x)
        d_weight = buffers.empty((rows, weight.shape[1]), weight)
        d_bias = bias.new_empty(rows)
        # Scaled probabilities would underflow in float16, so there `backward` applies the scale, in float32.
        if abi.PRECISIONS[call.precision] == torch.float16:
            call.scale = 1.0
            ctx.scale = scale
        else:
            call.scale = scale
            ctx.scale = 1.0
        call.d_weight = d_weight[:count]
        call.d_offsets = d_bias[:count]
        call.d_x = buffers.empty(x.shape, weight)
        call.d_target = weight.new_empty(len(x)) if call.words is None else d_bias[count:]
        _compute(call, fused)
        if call.words is not None:
            torch.mul(call.x, call.d_target[:, None], out=d_weight[count:])
            ids = torch.cat([call.words, call.targets])
            d_weight = row_gradient(ids, d_weight, weight.shape, sparse)
            d_bias = row_gradient(ids, d_bias, bias.shape, sparse=False)
        if call.log_extras is None:
            ctx.gradients = [call.d_x, d_weight, d_bias, None]
            return call.losses.sum() * scale
        ctx.gradients = [call.d_x, d_weight, d_bias, torch.sigmoid(call.log_extras + call.losses) * -call.scale]
        return with_extras(call.losses, call.log_extras).sum() * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None  # so that autograd can adopt the tensors without a copy
        if gradients is None:
            raise RuntimeError("the head's loss can be differentiated only once")
        if not upstream.is_cpu or upstream.item() * ctx.scale != 1:
            factor = upstream * ctx.scale
            gradients = [None if gradient is None else gradient.mul_(factor) for gradient in gradients]
        return *gradients, None, None, None, None, None, None


def cross_entropy(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    *,
    scale: float,
    fused: bool,
    candidates: Candidates | None = None,
    sparse: bool = False,
    adversarial: float = 0.0,
    log_extras: Tensor | None = None,
) -> Tensor:
    """Returns `scale` times the summed loss of x [tokens, width]. With candidates, the loss is a sampled estimate.

    `adversarial` (Wang, Gong and Liu 2019) changes the gradients alone: they are those of a softmax in which each
    target's row has moved against x by that share of its norm.

    exp(log_extras) [tokens] is added to each target's probability, for a head that mixes the softmax with another part.
    """
    if not len(targets):
        raise ValueError("targets: expected at least 1 token, got 0")
    return _CrossEntropy.apply(x, weight, bias, log_extras, targets, candidates, scale, fused, sparse, adversarial)


@torch.no_grad()
def token_losses(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *, fused: bool, entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Returns each target's negative log-probability and, if `entropy`, the entropy of its prediction, in nats."""
    call = new_call(x, weight, bias, targets, None)
    if entropy:
        call.entropies = torch.empty_like(call.losses)
    _compute(call, fused)
    return call.losses, call.entropies
