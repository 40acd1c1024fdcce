"""Memory that several recordings share, since only one of them runs at a time."""

import contextlib
import mmap

import torch
from torch import Tensor

_SMALLEST_BYTES = 16 << 10
_BLOCK_BYTES = 64 << 20
_ALIGNMENT = 256


class Arena:
    """Allocates a recording's tensors end to end. Every recording reuses the same memory, which stays in the cache."""

    def __init__(self) -> None:
        self._blocks: list[mmap.mmap] = []
        self._used = 0

    def start_again(self) -> None:
        self._used = 0

    def moved(self, tensor: Tensor) -> Tensor:
        """Returns a copy of the tensor in the arena. A tiny, huge or non-contiguous one is returned as it is."""
        if tensor.is_sparse:
            values = self.moved(tensor._values())
            coalesced = tensor.is_coalesced()
            return torch.sparse_coo_tensor(
                tensor._indices(), values, tensor.shape, check_invariants=False, is_coalesced=coalesced
            )
        size = tensor.numel() * tensor.element_size()
        if not _SMALLEST_BYTES <= size <= _BLOCK_BYTES or not tensor.is_contiguous():
            return tensor
        block, offset = divmod(self._used, _BLOCK_BYTES)
        if offset + size > _BLOCK_BYTES:
            block, offset = block + 1, 0
        if block == len(self._blocks):
            self._blocks.append(new_block(_BLOCK_BYTES))
        self._used = block * _BLOCK_BYTES + offset + size + -size % _ALIGNMENT
        place = memoryview(self._blocks[block])[offset : offset + size]
        return torch.frombuffer(place, dtype=tensor.dtype).resize_(tensor.shape).copy_(tensor)


def new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) if hasattr(mmap, "MAP_PRIVATE") else mmap.mmap(-1, size)
    except OSError as error:
        raise MemoryError(f"cannot allocate {size >> 20} MiB") from error
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are optional.
        block.madvise(mmap.MADV_HUGEPAGE)
    return block
