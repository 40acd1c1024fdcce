"""Tells whether torch is tracing or transforming the present call. Torch cannot see a kernel given bare pointers."""

import torch
from torch import Tensor

from lm.kernels import recording

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)


def is_traced(tensor: Tensor) -> bool:
    """Returns whether operations on the tensor are traced, counted or faked, so a kernel must run as an operator."""
    if torch.compiler.is_compiling() or type(tensor) not in _PLAIN_TYPES or tensor.is_meta:
        return True
    own_modes = 1 if recording.is_active() else 0  # a `Recording` does not count, since kernels report to it
    has_mode = torch._C._len_torch_dispatch_stack() > own_modes or _has_pre_dispatch_mode()
    return has_mode or torch._C._is_tracing()


def _has_pre_dispatch_mode() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def is_transformed(*tensors: Tensor | None) -> bool:
    """Returns whether only torch's own operations may run: under `torch.func`, forward-mode AD or ONNX export."""
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        return True
    if torch.compiler.is_dynamo_compiling():
        return False
    if (torch.compiler.is_compiling() or torch._C._is_tracing()) and torch.onnx.is_in_onnx_export():
        return True
    # Autograd batches the gradients for `jacobian(vectorize=True)` in an older way.
    return any(torch._C._functorch.is_legacy_batchedtensor(tensor) for tensor in tensors if tensor is not None)


def is_watched(tensor: Tensor) -> bool:
    return is_traced(tensor) or is_transformed(tensor)
