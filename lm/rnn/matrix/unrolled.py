"""The scan as a loop over its steps. It is the specification of the other backends."""

from typing import NamedTuple

import torch
from torch import Tensor


class Inputs(NamedTuple):
    q: Tensor  # [steps, batch, heads, key]
    k: Tensor
    v: Tensor  # [steps, batch, heads, value]
    log_decay: Tensor  # [steps, batch, heads, 1 or key]
    beta: Tensor | None  # [steps, batch, heads]
    state: Tensor  # [batch, heads, key, value]


def scan(inputs: Inputs) -> tuple[Tensor, Tensor]:
    state = inputs.state
    betas = [None] * inputs.k.shape[0] if inputs.beta is None else inputs.beta.unbind()
    outputs = []
    for q, k, v, log_decay, beta in zip(*(each.unbind() for each in inputs[:4]), betas, strict=True):
        state = log_decay.exp()[..., None] * state
        if beta is not None:
            v = beta[..., None] * (v - (k[..., None] * state).sum(2))
        state = state + k[..., None] * v[:, :, None]
        outputs.append((q[..., None] * state).sum(2))
    return torch.stack(outputs), state
