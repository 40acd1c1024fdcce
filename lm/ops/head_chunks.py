"""The head in library products, a chunk of tokens at a time: the CPU kernel's plain twin, and the way of a GPU."""

import torch
from torch import Tensor

from lm.kernels import abi, library
from lm.kernels.cuda_matrices import Copies
from lm.ops.head_job import HeadJob

_CHUNK_LOGITS = {"cpu": 1 << 21, "cuda": 1 << 26}
_OTHER_CHUNK_LOGITS = 1 << 24


def compute_in_chunks(job: HeadJob, kernels: library.Library | None) -> None:
    """The softmax between the products is the CUDA kernel of `kernels`, or else plain tensor operations."""
    x, weight = _operands(job, kernels)
    chunk_logits = _CHUNK_LOGITS.get(job.x.device.type, _OTHER_CHUNK_LOGITS)
    chunk_tokens = max(1, chunk_logits // len(weight))
    for first in range(0, len(job.x), chunk_tokens):
        _compute_chunk(job, kernels, slice(first, first + chunk_tokens), x, weight)


def _operands(job: HeadJob, kernels: library.Library | None) -> tuple[Tensor, Tensor]:
    """x and the candidates' rows, in the products' precision. For the kernel they are padded with zeros."""
    dtype = abi.PRECISIONS[job.precision]
    weight = job.weight if job.words is None else job.weight[job.words]
    if kernels is None:
        return job.x.to(dtype), weight.to(dtype)
    copies = Copies()
    weight = copies.padded(weight, dtype, rows_too=True)
    x = copies.padded(job.x, dtype)
    copies.run()
    return x, weight


def _compute_chunk(job: HeadJob, kernels: library.Library | None, part: slice, x: Tensor, weight: Tensor) -> None:
    targets = job.targets[part]
    logits = x[part] @ weight.T  # [tokens, candidates], and zeros in any padding
    target_logits = None
    if job.words is not None:
        target_logits = (job.x[part] * job.weight[targets]).sum(1) + job.bias[targets]
    if job.adversarial:
        pushes, margins = _adversary(job, part)
        if target_logits is None:
            logits.scatter_add_(1, targets[:, None], -margins[:, None].to(logits.dtype))
        else:
            target_logits = target_logits - margins

    if kernels is None:
        logits = _softmax(job, part, logits.to(job.weight.dtype), target_logits).to(weight.dtype)
    else:
        _softmax_kernel(kernels, job, part, logits, target_logits)
    if job.d_target is None or job.d_x is None:  # only the losses are wanted
        return

    d_logits = logits  # the softmax has left their gradient
    job.d_x[part] = (d_logits @ weight)[:, : job.x.shape[1]]
    if job.words is not None:
        job.d_x[part].addcmul_(job.d_target[part, None], job.weight[targets])
    if job.adversarial:
        job.d_x[part].addcmul_((job.d_target[part] * pushes)[:, None], job.x[part], value=-1)
        job.losses[part] = _without_margins(job.losses[part], margins)
    _add_weight_gradients(job, d_logits, x[part], is_first=part.start == 0)


def _add_weight_gradients(job: HeadJob, d_logits: Tensor, x: Tensor, is_first: bool) -> None:
    """The first chunk overwrites them."""
    assert job.d_weight is not None and job.d_offsets is not None
    candidates, width = job.d_weight.shape
    d_offsets = d_logits[:, :candidates].sum(0, dtype=job.d_offsets.dtype)
    if is_first:
        job.d_offsets.copy_(d_offsets)
    else:
        job.d_offsets += d_offsets

    is_padded = (d_logits.shape[1], x.shape[1]) != (candidates, width)
    if x.dtype == job.d_weight.dtype and not is_padded:
        job.d_weight.addmm_(d_logits.T, x, beta=0 if is_first else 1)
    elif is_first:
        job.d_weight.copy_((d_logits.T @ x)[:candidates, :width])
    else:
        job.d_weight.add_((d_logits.T @ x)[:candidates, :width])


def _adversary(job: HeadJob, part: slice) -> tuple[Tensor, Tensor]:
    """Each target's row loses its push times x, and so its logit loses its margin."""
    x_norms = torch.linalg.vector_norm(job.x[part], dim=1)
    distances = job.adversarial * torch.linalg.vector_norm(job.weight[job.targets[part]], dim=1)
    return torch.where(x_norms > 0, distances / x_norms, 0), distances * x_norms


def _without_margins(losses: Tensor, margins: Tensor) -> Tensor:
    """A loss is log(1 + the odds against the target), and a margin multiplies those odds by e^margin."""
    return torch.logaddexp(losses - margins, torch.log(-torch.expm1(-margins)))


def _softmax(job: HeadJob, part: slice, logits: Tensor, target_logits: Tensor | None) -> Tensor:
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
    kernels: library.Library, job: HeadJob, part: slice, logits: Tensor, target_logits: Tensor | None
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
