"""The loaded kernels of each kind of device."""

import ctypes
import functools
from pathlib import Path

import torch

from lm.kernels import cxx
from lm.kernels.abi import STRUCTS
from lm.kernels.build import BuildPlan, build
from lm.system.errors import BackendError
from lm.system.hardware import thread_count


class Library:
    """A shared library with the interface of `csrc/abi.h`."""

    def __init__(self, path: Path, cuda: bool) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.cuda = cuda

    def call(self, name: str, struct: ctypes.Structure, device: torch.device) -> None:
        function = getattr(self.functions, f"wordlm_{name}")
        function.restype = ctypes.c_char_p
        if device.type == "cuda":
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream().cuda_stream
                cublas = torch.cuda.current_blas_handle()
                context = STRUCTS["Context"](0, stream, cublas)
                failure = function(ctypes.byref(struct), ctypes.byref(context))
        else:
            context = STRUCTS["Context"](thread_count())
            failure = function(ctypes.byref(struct), ctypes.byref(context))
        if failure:
            kind = MemoryError if failure == b"out of memory" else BackendError
            raise kind(f"the fused {name} kernel failed: {failure.decode()}")


def open_library(recipe: BuildPlan, cuda: bool) -> Library:
    path = build(recipe)
    try:
        return Library(path, cuda)
    except OSError:
        path.unlink(missing_ok=True)  # a damaged cache entry
    try:
        return Library(build(recipe), cuda)
    except OSError as error:
        raise BackendError(f"cannot load the fused kernels ({error}); backend=cudnn needs no build") from error


def library_for(device: torch.device) -> Library:
    """Compiles on first use."""
    if device.type == "cpu":
        return _cpu_library()
    if device.type == "cuda":
        return _cuda_library(torch.cuda.get_device_capability(device))
    raise BackendError(f"the fused backend runs on cpu and cuda, not {device.type}; use backend=unrolled")


@functools.cache
def _cpu_library() -> Library:
    return open_library(cxx.recipe(), cuda=False)


@functools.cache
def _cuda_library(capability: tuple[int, int]) -> Library:
    from lm.kernels import nvcc

    return open_library(nvcc.recipe_for_torch(capability), cuda=True)


def has_fast_bfloat16() -> bool:
    """Whether the CPU kernels multiply in bfloat16. Otherwise they stay in float32."""
    return bool(_cpu_library().functions.wordlm_has_bfloat16())
