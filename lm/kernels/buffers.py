"""Large CPU tensors from a pool.

The C library hands every large block back to the system when it is freed, and each training step
would then pay a page fault for every 4 KiB of its activations and gradients.
"""

import math
import mmap
import threading
import weakref
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from lm.kernels import recording
from lm.kernels.arena import new_block
from lm.kernels.watching import is_traced

_SMALLEST_BYTES = 128 << 10
_PATIENCE = 200  # a free block is kept for this many requests

_lock = threading.Lock()
_returned: deque[mmap.mmap] = deque()  # filled by finalizers, which must not take the lock
_free: list[tuple[mmap.mmap, int]] = []  # with the request at which each was seen to be free
_requests = 0


def empty(shape: Sequence[int], like: Tensor) -> Tensor:
    """Returns an uninitialised tensor with the dtype and device of `like`."""
    size = math.prod(shape) * like.element_size()
    if size < _SMALLEST_BYTES or not like.is_cpu or is_traced(like) or recording.has_arena():
        return like.new_empty(tuple(shape))
    block = _take(size)
    view = memoryview(block)[:size]  # the tensor's storage owns it
    finalizer = weakref.finalize(view, _returned.append, block)
    finalizer.atexit = False
    return torch.frombuffer(view, dtype=like.dtype).resize_(tuple(shape))  # a view could not be an operator's result


def _take(size: int) -> mmap.mmap:
    global _requests
    # Eight sizes to an octave, so that windows of similar lengths share blocks.
    granule = 1 << (size.bit_length() - 4)
    size = (size + granule - 1) // granule * granule
    with _lock:
        _requests += 1
        while _returned:
            _free.append((_returned.popleft(), _requests))
        while _free and _free[0][1] < _requests - _PATIENCE:
            del _free[0]
        for index in reversed(range(len(_free))):  # the latest is likeliest to be in cache
            if len(_free[index][0]) == size:
                return _free.pop(index)[0]
    return new_block(size)


def release() -> None:
    """Gives the kernels' idle buffers back to the system."""
    with _lock:
        _returned.clear()
        _free.clear()
