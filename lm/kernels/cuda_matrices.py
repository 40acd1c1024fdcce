"""Matrices on a GPU, padded so that cuBLAS can use its aligned kernels: the binding of csrc/cuda/matrices.cu."""

import ctypes

import torch
from torch import Tensor

from lm.kernels import abi, library

_ALIGNMENT = 8  # `padded` in csrc/cuda/device.h


def padded_size(size: int) -> int:
    return size + -size % _ALIGNMENT


def _side(name: str, matrix: Tensor) -> dict[str, int]:
    return {
        name: matrix.data_ptr(),
        f"{name}_precision": abi.PRECISIONS.index(matrix.dtype),
        f"{name}_rows": matrix.shape[0],
        f"{name}_columns": matrix.shape[1],
        f"{name}_stride": matrix.stride(0),
    }


class Copies:
    """Gathers copies of matrices, which `run` then makes in one launch."""

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []

    def add(self, target: Tensor, source: Tensor) -> None:
        """Queues a copy of `source` into `target`.

        The part of the target that the source does not reach becomes zero, and what the target cannot hold is left out.
        """
        if target.numel():
            self._pairs.append((target, source if source.stride(1) == 1 else source.contiguous()))

    def padded(self, matrix: Tensor, dtype: torch.dtype, rows_too: bool = False) -> Tensor:
        """Returns the matrix as `dtype`, contiguous and with padded columns (and rows, if `rows_too`).

        A matrix that is already so is returned itself. Otherwise the result is a copy, which is ready after `run`.
        """
        rows, columns = matrix.shape
        shape = (padded_size(rows) if rows_too else rows, padded_size(columns))
        if matrix.shape == shape and matrix.dtype == dtype and matrix.is_contiguous():
            return matrix
        target = matrix.new_empty(shape, dtype=dtype)
        self.add(target, matrix)
        return target

    def zeros(self, rows: int, columns: int, like: Tensor) -> Tensor:
        target = like.new_empty(rows, padded_size(columns))
        self.add(target, like.new_empty(0, 1))
        return target

    def product(self, target: Tensor, a: Tensor, b: Tensor) -> None:
        """Multiplies padded matrices a and b, each of which may be a transposed view.

        `target` has the result after `run`.
        """
        result = target
        if target.shape != (len(a), b.shape[1]) or target.stride(0) % _ALIGNMENT:
            result = target.new_empty(len(a), b.shape[1])
            self.add(target, result)
        struct = abi.STRUCTS["Product"](
            precision=abi.PRECISIONS.index(a.dtype),
            rows=len(a),
            columns=b.shape[1],
            depth=len(b),
            a=a.data_ptr(),
            a_depth_major=a.stride(1) != 1,
            b=b.data_ptr(),
            b_depth_major=b.stride(1) == 1,
            c=result.data_ptr(),
            c_stride=result.stride(0),
        )
        library.library_for(a.device).call("product", struct, a.device)

    def run(self) -> None:
        if not self._pairs:
            return
        device = self._pairs[0][0].device
        copy = abi.STRUCTS["Copy"]
        structs = [copy(**_side("to", target), **_side("from", source)) for target, source in self._pairs]
        array = (copy * len(structs))(*structs)
        struct = abi.STRUCTS["Copies"](count=len(structs), copies=ctypes.addressof(array))
        library.library_for(device).call("copy", struct, device)
        self._pairs = []
