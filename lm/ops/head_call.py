"""The head's checked arguments, and the tensors that it fills."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from lm.kernels import abi, recording
from lm.kernels.checks import check_tensor
from lm.ops.sampling import Candidates


@dataclass
class HeadCall:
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
    log_extras: Tensor | None = None
    entropies: Tensor | None = None
    d_target: Tensor | None = None
    d_x: Tensor | None = None
    d_weight: Tensor | None = None
    d_offsets: Tensor | None = None


def _check_ids(targets: Tensor, vocab_size: int) -> None:
    lowest, highest = map(int, targets.aminmax())
    if lowest < 0 or highest >= vocab_size:
        raise ValueError(f"targets: expected ids from 0 to {vocab_size - 1}, got {lowest} to {highest}")


def new_call(x: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, candidates: Candidates | None) -> HeadCall:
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
    return HeadCall(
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
