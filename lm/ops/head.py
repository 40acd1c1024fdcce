"""The output layer and its cross-entropy in one operation, which never holds tokens x vocabulary.

The gradients are computed with the loss, a chunk of tokens at a time, while the logits exist.
"""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from lm.kernels import abi, buffers, library, recording, watching
from lm.kernels.checks import check_tensor
from lm.kernels.cuda_matrices import Copies
from lm.ops.rows import row_gradient
from lm.ops.sampling import Candidates

_CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
_OTHER_CHUNK_LOGITS = 1 << 24


@dataclass
class _Job:
    """The fields of `Head` in csrc/abi.h."""

    precision: int
    x: Tensor
    weight: Tensor
    bias: Tensor
    targets: Tensor
    words: Tensor | None
    slots: Tensor
    offsets: Tensor
    losses: Tensor
    scale: float = 1.0
    adversarial: float = 0.0
    entropies: Tensor | None = None
    d_target: Tensor | None = None
    d_x: Tensor | None = None
    d_weight: Tensor | None = None
    d_offsets: Tensor | None = None


def _check_ids(targets: Tensor, vocab_size: int) -> None:
    lowest, highest = map(int, targets.aminmax())
    if lowest < 0 or highest >= vocab_size:
        raise ValueError(f"targets: expected ids from 0 to {vocab_size - 1}, got {lowest} to {highest}")


def _new_job(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, candidates: Candidates | None) -> _Job:
    check_tensor("x", x, (len(targets), weight.shape[1]), None, weight.device)
    check_tensor("bias", bias, weight.shape[:1], weight.dtype, weight.device)
    check_tensor("targets", targets, x.shape[:1], torch.int64, weight.device)
    if targets.is_cpu and len(targets):
        recording.perform(functools.partial(_check_ids, targets, len(weight)))
    x = x.to(weight.dtype).contiguous()
    targets = targets.contiguous()
    if candidates is None:
        words = None
        offsets = bias
        slots = targets
    else:
        words = candidates.words
        offsets = bias[words] - candidates.log_chances
        slots = torch.searchsorted(words, targets).clamp_(max=len(words) - 1)
        slots = torch.where(words[slots] == targets, slots, -1)
    return _Job(
        precision=abi.precision_of(weight),
        x=x,
        weight=weight,
        bias=bias,
        targets=targets,
        words=words,
        slots=slots,
        offsets=offsets,
        losses=x.new_empty(len(x)),
    )


def _compute(job: _Job, fused: bool) -> None:
    device = job.x.device
    kernels = None
    if fused and job.weight.dtype == torch.float32 and not watching.is_watched(job.x):
        kernels = library.library_for(device)
    if kernels is not None and not kernels.cuda:
        tokens, width = job.x.shape
        struct = abi.pack("Head", device, **vars(job), tokens=tokens, width=width, candidates=len(job.offsets))
        kernels.call("head", struct, device)
        return
    if job.entropies is not None:  # the CUDA kernel computes none
        kernels = None
    with torch.autocast(device.type, enabled=False):
        _compute_in_chunks(job, kernels)


def _compute_in_chunks(job: _Job, kernels: library.Library | None) -> None:
    """Library products around a softmax that is our CUDA kernel, or plain tensor operations."""
    operand_dtype = abi.PRECISIONS[job.precision]
    sum_dtype = job.weight.dtype
    weight = job.weight if job.words is None else job.weight[job.words]
    candidates, width = weight.shape
    if kernels is None:
        weight = weight.to(operand_dtype)
        all_x = job.x.to(operand_dtype)
    else:
        copies = Copies()
        weight = copies.padded(weight, operand_dtype, rows_too=True)
        all_x = copies.padded(job.x, operand_dtype)
        copies.run()
    chunk_logits = _CHUNK_LOGITS.get(job.x.device.type, _OTHER_CHUNK_LOGITS)
    chunk_tokens = max(1, chunk_logits // len(weight))
    for first in range(0, len(job.x), chunk_tokens):
        part = slice(first, first + chunk_tokens)
        x = all_x[part]
        targets = job.targets[part]
        logits = x @ weight.T  # [tokens, candidates], and zeros in any padding
        target_logits = None
        if job.words is not None:
            target_logits = (job.x[part] * job.weight[targets]).sum(1) + job.bias[targets]
        if job.adversarial:
            pushes, margins = _adversary(job, part)
            if target_logits is None:
                logits.scatter_add_(1, targets[:, None], -margins[:, None].to(operand_dtype))
            else:
                target_logits = target_logits - margins
        if kernels is None:
            logits = _softmax(job, part, logits.to(sum_dtype), target_logits).to(operand_dtype)
        else:
            _softmax_kernel(kernels, job, part, logits, target_logits)
        if job.d_target is None or job.d_x is None or job.d_weight is None or job.d_offsets is None:
            continue
        # From here on, `logits` holds their gradient.
        job.d_x[part] = (logits @ weight)[:, :width]
        if job.words is not None:
            job.d_x[part].addcmul_(job.d_target[part, None], job.weight[targets])
        if job.adversarial:
            job.d_x[part].addcmul_((job.d_target[part] * pushes)[:, None], job.x[part], value=-1)
            job.losses[part] = _without_margins(job.losses[part], margins)
        d_offsets = logits[:, :candidates].sum(0, dtype=sum_dtype)
        if first == 0:
            job.d_offsets.copy_(d_offsets)
        else:
            job.d_offsets += d_offsets
        if operand_dtype == sum_dtype and weight.shape == job.d_weight.shape:
            job.d_weight.addmm_(logits.T, x, beta=0 if first == 0 else 1)
        elif first == 0:
            job.d_weight.copy_((logits.T @ x)[:candidates, :width])
        else:
            job.d_weight.add_((logits.T @ x)[:candidates, :width])


def _adversary(job: _Job, part: slice) -> tuple[Tensor, Tensor]:
    """Each target's row loses its push times x, and so its logit loses its margin."""
    x_norms = torch.linalg.vector_norm(job.x[part], dim=1)
    distances = job.adversarial * torch.linalg.vector_norm(job.weight[job.targets[part]], dim=1)
    return torch.where(x_norms > 0, distances / x_norms, 0), distances * x_norms


def _without_margins(losses: Tensor, margins: Tensor) -> Tensor:
    """A loss is log(1 + the odds against the target), and a margin multiplies those odds by e^margin."""
    return torch.logaddexp(losses - margins, torch.log(-torch.expm1(-margins)))


def _softmax(job: _Job, part: slice, logits: Tensor, target_logits: Tensor | None) -> Tensor:
    """Writes the losses and returns the logits' gradient."""
    logits += job.offsets
    column = job.slots[part, None]
    if target_logits is not None:  # the target is counted once, exactly, in a column of its own
        logits.masked_fill_(column == torch.arange(logits.shape[1], device=logits.device), -torch.inf)
        column = torch.full_like(column, logits.shape[1])
        logits = torch.cat([logits, target_logits[:, None]], dim=1)
    log_p = logits.log_softmax(1)
    job.losses[part] = -log_p.gather(1, column)[:, 0]
    if job.entropies is not None:
        job.entropies[part] = -(log_p.exp() * log_p).sum(1)
    if job.d_target is None:
        return logits
    job.d_target[part] = job.scale * torch.expm1(-job.losses[part])
    d_logits = log_p.exp_().mul_(job.scale)
    d_logits.scatter_(1, column, job.d_target[part, None])
    return d_logits[:, : len(job.offsets)]


def _softmax_kernel(
    kernels: library.Library, job: _Job, part: slice, logits: Tensor, target_logits: Tensor | None
) -> None:
    """`_softmax` in place."""
    struct = abi.pack(
        "Head",
        logits.device,
        precision=job.precision,
        tokens=logits.shape[0],
        candidates=len(job.offsets),
        logit_stride=logits.shape[1],
        logits=logits,
        target_logits=target_logits,
        slots=job.slots[part],
        offsets=job.offsets,
        losses=job.losses[part],
        scale=job.scale,
        d_target=None if job.d_target is None else job.d_target[part],
    )
    kernels.call("head", struct, logits.device)


class _Loss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        targets: Tensor,
        candidates: Candidates | None,
        scale: float,
        fused: bool,
        sparse: bool,
        adversarial: float,
    ) -> Tensor:
        job = _new_job(x, weight, bias, targets, candidates)
        job.adversarial = adversarial
        count = len(job.offsets)
        # With candidates, the targets' own rows follow theirs.
        rows = count if job.words is None else count + len(x)
        d_weight = buffers.empty((rows, weight.shape[1]), weight)
        d_bias = bias.new_empty(rows)
        # Scaled probabilities would underflow in float16, so there the scale waits for float32.
        if abi.PRECISIONS[job.precision] == torch.float16:
            job.scale = 1.0
            ctx.scale = scale
        else:
            job.scale = scale
            ctx.scale = 1.0
        job.d_weight = d_weight[:count]
        job.d_offsets = d_bias[:count]
        job.d_x = buffers.empty(x.shape, weight)
        job.d_target = weight.new_empty(len(x)) if job.words is None else d_bias[count:]
        _compute(job, fused)
        if job.words is not None:
            torch.mul(job.x, job.d_target[:, None], out=d_weight[count:])
            ids = torch.cat([job.words, job.targets])
            d_weight = row_gradient(ids, d_weight, weight.shape, sparse)
            d_bias = row_gradient(ids, d_bias, bias.shape, sparse=False)
        ctx.gradients = [job.d_x, d_weight, d_bias]
        return job.losses.sum() * scale

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        ctx.gradients = None  # so that autograd can adopt the tensors without a copy
        if gradients is None:
            raise RuntimeError("the head's loss can be differentiated only once")
        if not upstream.is_cpu or upstream.item() * ctx.scale != 1:
            factor = upstream * ctx.scale
            gradients = [gradient.mul_(factor) for gradient in gradients]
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
) -> Tensor:
    """`scale` times the summed loss of x [tokens, width]. With candidates, a sampled estimate.

    `adversarial` (Wang, Gong and Liu 2019) changes the gradients alone: they are those of a softmax in which each
    target's row has moved against x by that share of its norm.
    """
    if not len(targets):
        raise ValueError("targets: expected at least 1 token, got 0")
    return _Loss.apply(x, weight, bias, targets, candidates, scale, fused, sparse, adversarial)


@torch.no_grad()
def token_losses(
    x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, *, fused: bool, entropy: bool = False
) -> tuple[Tensor, Tensor | None]:
    """Each target's negative log-probability, and the entropy of its prediction, in nats."""
    job = _new_job(x, weight, bias, targets, None)
    if entropy:
        job.entropies = torch.empty_like(job.losses)
    _compute(job, fused)
    return job.losses, job.entropies
