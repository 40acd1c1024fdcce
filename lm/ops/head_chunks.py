"""Computes the head with library products, a chunk of tokens at a time.

This is the plain twin of the CPU kernel, and a GPU uses it too, as does a CPU whose products go to PyTorch.
"""

import torch
from torch import Tensor

from lm.kernels import abi, library
from lm.kernels.cuda_matrices import Copies
from lm.ops.head_call import HeadCall

_CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
_OTHER_CHUNK_LOGITS = 1 << 24
_FEWEST_FUSED_TOKENS = 32  # in a chunk, since matrix units would idle on fewer


def compute_in_chunks(call: HeadCall, kernels: library.Library | None) -> None:
    """Fills the call's losses and any gradients that it wants, a chunk of tokens at a time.

    The softmax between the products is the kernel of `kernels`, or plain tensor operations if that is None.
    """
    x, weight = _operands(call, kernels)
    chunk_logits = _CHUNK_LOGITS.get(call.x.device.type, _OTHER_CHUNK_LOGITS)
    chunk_tokens = max(1 if kernels is None else _FEWEST_FUSED_TOKENS, chunk_logits // len(weight))
    for first in range(0, len(call.x), chunk_tokens):
        _compute_chunk(call, kernels, slice(first, first + chunk_tokens), x, weight)


def _operands(call: HeadCall, kernels: library.Library | None) -> tuple[Tensor, Tensor]:
    """Returns x and the candidates' rows in the products' precision. For CUDA they are padded with zeros."""
    dtype = abi.PRECISIONS[call.precision]
    weight = call.weight if call.words is None else call.weight[call.words]
    if kernels is None or not kernels.cuda:
        return call.x.to(dtype), weight.to(dtype)
    copies = Copies()
    weight = copies.padded(weight, dtype, rows_too=True)
    x = copies.padded(call.x, dtype)
    copies.run()
    return x, weight


def _compute_chunk(call: HeadCall, kernels: library.Library | None, part: slice, x: Tensor, weight: Tensor) -> None:
    targets = call.targets[part]
    logits = x[part] @ weight.T  # [tokens, candidates], and zeros in any padding
    target_logits = None
    if call.words is not None:
        target_logits = (call.x[part] * call.weight[targets]).sum(1) + call.bias[targets]
    if call.adversarial:
        pushes, margins = _adversary(call, part)
        if target_logits is None:
            logits.scatter_add_(1, targets[:, None], -margins[:, None].to(logits.dtype))
        else:
            target_logits = target_logits - margins

    if kernels is None:
        logits = _softmax(call, part, logits.to(call.weight.dtype), target_logits).to(weight.dtype)
    else:
        _softmax_kernel(kernels, call, part, logits, target_logits)
    if call.d_target is None or call.d_x is None:  # only the losses are wanted
        return

    d_logits = logits  # the softmax has left their gradient
    if call.adversarial:
        call.losses[part] = _without_margins(call.losses[part], margins)
    if call.log_extras is not None:
        own_shares = torch.sigmoid(-call.losses[part] - call.log_extras[part])
        d_logits.mul_(own_shares[:, None])
        call.d_target[part] *= own_shares
    call.d_x[part] = (d_logits @ weight)[:, : call.x.shape[1]]
    if call.words is not None:
        call.d_x[part].addcmul_(call.d_target[part, None], call.weight[targets])
    if call.adversarial:
        call.d_x[part].addcmul_((call.d_target[part] * pushes)[:, None], call.x[part], value=-1)
    _add_weight_gradients(call, d_logits, x[part], is_first=part.start == 0)


def _add_weight_gradients(call: HeadCall, d_logits: Tensor, x: Tensor, is_first: bool) -> None:
    """Adds a chunk's share to `call.d_weight` and `call.d_offsets`. The first chunk overwrites them instead."""
    assert call.d_weight is not None and call.d_offsets is not None
    candidates, width = call.d_weight.shape
    d_offsets = d_logits[:, :candidates].sum(0, dtype=call.d_offsets.dtype)
    if is_first:
        call.d_offsets.copy_(d_offsets)
    else:
        call.d_offsets += d_offsets

    is_padded = (d_logits.shape[1], x.shape[1]) != (candidates, width)
    if x.dtype == call.d_weight.dtype and not is_padded:
        call.d_weight.addmm_(d_logits.T, x, beta=0 if is_first else 1)
    elif is_first:
        call.d_weight.copy_((d_logits.T @ x)[:candidates, :width])
    else:
        call.d_weight.add_((d_logits.T @ x)[:candidates, :width])


def _adversary(call: HeadCall, part: slice) -> tuple[Tensor, Tensor]:
    """Returns each token's adversarial push and margin.

    The adversary subtracts push * x from the target's row of the weight, which lowers the target's logit by the margin.
    """
    x_norms = torch.linalg.vector_norm(call.x[part], dim=1)
    distances = call.adversarial * torch.linalg.vector_norm(call.weight[call.targets[part]], dim=1)
    return torch.where(x_norms > 0, distances / x_norms, 0), distances * x_norms


def _without_margins(losses: Tensor, margins: Tensor) -> Tensor:
    """Returns the losses as they would be without the adversary's margins.

    A loss is log(1 + the odds against the target), and a margin multiplies those odds by e^margin.
    """
    return torch.logaddexp(losses - margins, torch.log(-torch.expm1(-margins)))


def _softmax(call: HeadCall, part: slice, logits: Tensor, target_logits: Tensor | None) -> Tensor:
    """Writes the losses and returns the logits' gradient."""
    logits += call.offsets
    column = call.slots[part, None]
    if target_logits is not None:  # the target is counted once, exactly, in a column of its own
        logits.masked_fill_(column == torch.arange(logits.shape[1], device=logits.device), -torch.inf)
        column = torch.full_like(column, logits.shape[1])
        logits = torch.cat([logits, target_logits[:, None]], dim=1)
    log_p = logits.log_softmax(1)
    call.losses[part] = -log_p.gather(1, column)[:, 0]
    if call.entropies is not None:
        call.entropies[part] = -(log_p.exp() * log_p).sum(1)
    if call.d_target is None:
        return logits
    call.d_target[part] = call.scale * torch.expm1(-call.losses[part])
    d_logits = log_p.exp_().mul_(call.scale)
    d_logits.scatter_(1, column, call.d_target[part, None])
    return d_logits[:, : len(call.offsets)]


def _softmax_kernel(
    kernels: library.Library, call: HeadCall, part: slice, logits: Tensor, target_logits: Tensor | None
) -> None:
    """Does the work of `_softmax` with a kernel, in place in `logits`."""
    struct = abi.pack(
        "Head",
        logits.device,
        precision=call.precision,
        tokens=logits.shape[0],
        candidates=len(call.offsets),
        logit_stride=logits.shape[1],
        logits=logits,
        target_logits=target_logits,
        slots=call.slots[part],
        offsets=call.offsets,
        losses=call.losses[part],
        scale=call.scale,
        d_target=None if call.d_target is None else call.d_target[part],
    )
    kernels.call("softmax", struct, logits.device)
