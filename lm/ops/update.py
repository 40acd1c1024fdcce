"""Gradient norms, clipping, the optimizer's rule and weight averaging, as one operation."""

import ctypes
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lm.kernels import abi, library
from lm.kernels.checks import check_tensor
from lm.ops.lag import Lag

OPTIMIZERS = ("sgd", "adamw")  # in the order of `enum Optimizer`
_PARTIAL_SUMS = 256  # for each weight: the width of `Update::partial_sums`


class Slot(NamedTuple):
    weight: Tensor
    gradient: Tensor  # dense, or sparse by rows
    mean: Tensor | None = None
    variance: Tensor | None = None
    average: Tensor | None = None
    weight_decay: float = 0.0
    lag: Lag | None = None  # with it, the CPU kernel leaves behind the rows that a sparse gradient does not have


class Rule(NamedTuple):
    """The fields of `Update` in csrc/abi.h."""

    optimizer: int
    clip: float
    rate: float
    beta1: float
    beta2: float
    epsilon: float
    correction1: float
    correction2: float
    average_share: float

    def varying(self) -> Tensor:
        """Returns the fields that change from step to step, in the order of `Update::varying`."""
        values = [self.rate, self.correction1, self.correction2, self.average_share]
        return torch.tensor(values, dtype=torch.float64, device="cpu")


@torch.no_grad()
def update(slots: Sequence[Slot], rule: Rule, fused: bool, varying: Tensor | None = None) -> Tensor:
    """Updates the weights, and returns each gradient's norm before clipping. No weight moves unless all are finite.

    The CUDA kernel reads `varying`, on the device, in place of those fields of the rule. So a graph can replay it.
    """
    if fused and slots[0].weight.dtype == torch.float32:
        return _update_kernel(slots, rule, varying)
    return _update_tensors(slots, rule)


def _pack_slot(slot: Slot, rule: Rule, device: torch.device, cuda: bool) -> ctypes.Structure:
    weight = slot.weight
    for name, tensor in slot._asdict().items():
        if isinstance(tensor, Tensor):
            check_tensor(name, tensor, weight.shape, torch.float32, device)
    if OPTIMIZERS[rule.optimizer] == "adamw" and (slot.mean is None or slot.variance is None):
        raise ValueError("AdamW needs a mean and a variance for every weight")
    rows = len(weight) if weight.dim() else 1
    gradient = slot.gradient
    index = None
    if gradient.is_sparse and cuda:
        gradient = gradient.to_dense()
    if gradient.is_sparse:
        index = gradient._indices()[0].contiguous()
        gradient = gradient._values()
    return abi.pack(
        "Parameter",
        device,
        rows=rows,
        width=weight.numel() // rows,
        weight=weight,
        gradient=gradient.contiguous(),
        mean=slot.mean,
        variance=slot.variance,
        average=slot.average,
        weight_decay=slot.weight_decay,
        lag=None if slot.lag is None else slot.lag.address,
        index=index,
        used=rows if index is None else len(gradient),
    )


def _update_kernel(slots: Sequence[Slot], rule: Rule, varying: Tensor | None) -> Tensor:
    device = slots[0].weight.device
    kernels = library.library_for(device)
    # The array holds copies of the structs, so it is this list that keeps their tensors alive.
    parameters = [_pack_slot(slot, rule, device, kernels.cuda) for slot in slots]
    array = (abi.STRUCTS["Parameter"] * len(slots))(*parameters)
    norms = torch.empty(len(slots), dtype=torch.float32, device=device)
    struct = abi.pack(
        "Update",
        device,
        count=len(slots),
        parameters=ctypes.addressof(array),
        norms=norms,
        varying=varying,
        partial_sums=norms.new_empty(len(slots), _PARTIAL_SUMS) if kernels.cuda else None,
        **rule._asdict(),
    )
    kernels.call("update", struct, device)
    torch.autograd.graph.increment_version([slot.weight for slot in slots])
    return norms


def gradient_norm(gradient: Tensor) -> Tensor:
    """Returns the norm of a dense or a sparse gradient."""
    gradient = torch.atleast_1d(gradient.to_dense())
    # By rows first: one float32 sum over millions of values loses three digits on a CPU.
    row_norms = torch.linalg.vector_norm(gradient, dim=-1).double()
    return torch.linalg.vector_norm(row_norms).to(gradient.dtype)


def _update_tensors(slots: Sequence[Slot], rule: Rule) -> Tensor:
    gradients = [slot.gradient.to_dense() if slot.gradient.is_sparse else slot.gradient for slot in slots]
    norms = torch.stack([gradient_norm(gradient) for gradient in gradients])
    total = torch.linalg.vector_norm(norms)
    finite = total.isfinite()
    if total.is_cpu and not finite:
        return norms
    # To avoid waiting for a GPU, the step is multiplied by 1 if the norm is finite, and otherwise by 0.
    one_if_finite = finite.to(total.dtype)
    clip_factor = torch.where(total > rule.clip, rule.clip / total, 1.0)
    rate = one_if_finite * rule.rate
    average_share = one_if_finite * rule.average_share
    for slot, gradient in zip(slots, gradients, strict=True):
        if not total.is_cpu:
            gradient = torch.where(finite, gradient, 0.0)
        if slot.weight_decay:
            slot.weight.mul_(1 - rate * slot.weight_decay)
        if slot.mean is None or slot.variance is None:
            slot.weight.addcmul_(gradient, rate * clip_factor, value=-1)
        else:
            gradient = gradient * clip_factor
            slot.mean.lerp_(gradient, one_if_finite * (1 - rule.beta1))
            slot.variance.lerp_(gradient.square_(), one_if_finite * (1 - rule.beta2))
            spread = slot.variance.sqrt().div_(math.sqrt(rule.correction2)).add_(rule.epsilon)
            slot.weight.addcmul_(slot.mean / spread, rate, value=-1 / rule.correction1)
        if slot.average is not None:
            slot.average.lerp_(slot.weight, average_share)
    return norms
