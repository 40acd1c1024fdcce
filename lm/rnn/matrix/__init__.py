"""The recurrence of layers whose state is a matrix, such as GLA, Mamba-2 and Gated DeltaNet."""

import contextlib

import torch
from torch import Tensor

from lm.kernels.checks import check_tensor
from lm.rnn.matrix import chunks, fused, unrolled
from lm.rnn.matrix.unrolled import Inputs
from lm.system.errors import InputError, InputTypeError

_BACKENDS = {"fused": fused.scan, "cudnn": chunks.scan, "unrolled": unrolled.scan}


def matrix_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
    state: Tensor | None = None,
    backend: str = "fused",
) -> tuple[Tensor, Tensor]:
    """Runs a matrix S through the steps, in each head. Returns the outputs, and S after the last step.

        S = exp(log_decay) S
        S += k v^T, or with `beta`, S += beta k (v - S^T k)^T
        output = S^T q

    q and k are [steps, batch, heads, key]. v and the output are [steps, batch, heads, value]. S is [batch, heads, key,
    value], and starts as `state` or as zeros. `beta` is [steps, batch, heads]. So is `log_decay`, or it has a last axis
    of `key` for a decay of each row. Nothing is scaled or normalised. It computes in float32, or in float64 if v is.
    """
    if backend not in _BACKENDS:
        raise InputError(f"backend: expected one of {', '.join(_BACKENDS)}, got {backend!r}")
    _check(q, k, v, log_decay, beta, state)
    dtype = torch.promote_types(v.dtype, torch.float32)
    steps, batch, heads, key_size = k.shape
    if state is None:
        state = v.new_zeros(batch, heads, key_size, v.shape[3])
    if log_decay.dim() == 3:
        log_decay = log_decay[..., None]
    q, k, v, log_decay, state = (each.to(dtype) for each in (q, k, v, log_decay, state))
    if not steps or not state.numel():
        return torch.zeros_like(v), state
    is_mixed = not v.is_meta and torch.is_autocast_enabled(v.device.type)
    with torch.autocast(v.device.type, enabled=False) if is_mixed else contextlib.nullcontext():
        return _BACKENDS[backend](Inputs(q, k, v, log_decay, None if beta is None else beta.to(dtype), state))


def _check(q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor | None, state: Tensor | None) -> None:
    for name, tensor in {"k": k, "v": v, "log_decay": log_decay}.items():
        if not isinstance(tensor, Tensor):
            raise InputTypeError(f"{name}: expected a tensor, got {type(tensor).__name__}")
    if k.dim() != 4 or v.dim() != 4:
        raise InputError(f"k and v: expected [steps, batch, heads, size], got {tuple(k.shape)} and {tuple(v.shape)}")
    steps, batch, heads, key_size = k.shape
    check_tensor("q", q, k.shape, None, k.device)
    check_tensor("v", v, (steps, batch, heads, v.shape[3]), None, k.device)
    check_tensor("log_decay", log_decay, k.shape if log_decay.dim() == 4 else k.shape[:3], None, k.device)
    if beta is not None:
        check_tensor("beta", beta, k.shape[:3], None, k.device)
    if state is not None:
        check_tensor("state", state, (batch, heads, key_size, v.shape[3]), None, k.device)
