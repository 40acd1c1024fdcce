"""The loaded kernels of each kind of device."""

import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from lm.kernels import abi, cxx, nvcc, recording, watching
from lm.kernels.build import BuildPlan, build, for_cell
from lm.system.errors import BackendError, BuildError
from lm.system.hardware import thread_count, use_one_thread_after_fork

Capability = tuple[int, int]  # of a GPU
_WORKSPACE_BYTES = 32 << 20  # what cuBLAS asks for on Hopper; older GPUs need less


class Library:
    """A shared library with the interface of `csrc/abi.h`."""

    def __init__(self, path: Path, cuda: bool) -> None:
        self.functions = ctypes.CDLL(str(path))
        self.path = path
        self.cuda = cuda
        use_one_thread_after_fork()

    def address_of(self, name: str) -> int | None:
        return ctypes.cast(getattr(self.functions, f"wordlm_{name}"), ctypes.c_void_p).value

    def call(self, name: str, struct: ctypes.Structure, device: torch.device) -> None:
        function = getattr(self.functions, f"wordlm_{name}")
        function.restype = ctypes.c_char_p
        if device.type == "cuda":
            with torch.cuda.device(device):
                stream = torch.cuda.current_stream().cuda_stream
                cublas = torch.cuda.current_blas_handle()
                workspace = torch.empty(_WORKSPACE_BYTES, dtype=torch.uint8, device=device)
                context = abi.STRUCTS["Context"](0, stream, cublas, workspace.data_ptr(), _WORKSPACE_BYTES)
                _run(name, function, struct, context)
        else:
            context = abi.STRUCTS["Context"](thread_count())
            recording.perform(functools.partial(_run, name, function, struct, context))


def _run(name: str, function: Callable[..., bytes | None], struct: ctypes.Structure, context: ctypes.Structure) -> None:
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
        raise BuildError(f"cannot load the fused kernels ({error}); choose another compiler") from error


def library_for(device: torch.device) -> Library:
    """Returns the main library, which has the kernels that are the same for every cell. Compiles on first use."""
    return _main_library(_capability(device))


def cpu_kernels_take(x: Tensor) -> bool:
    """Returns whether the float32 kernels that only a CPU has can run on x."""
    if x.dtype != torch.float32 or not x.is_cpu or watching.is_watched(x):
        return False
    return not library_for(x.device).cuda  # the tests run the CUDA source on a CPU


def call_on_cpu(kernel: str, struct: str, fields: abi.Fields) -> None:
    """Runs a kernel of the CPU's main library on the struct of that name in csrc/abi.h."""
    device = torch.device("cpu")
    library_for(device).call(kernel, abi.pack(struct, device, **fields), device)


def cell_library_for(cell: str, device: torch.device) -> Library:
    """Returns the library of a cell, given its generated source. Compiles on first use."""
    return _cell_library(cell, _capability(device))


def _capability(device: torch.device) -> Capability | None:
    if device.type == "cpu":
        return None
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)
    raise BackendError(f"the fused backend runs on cpu and cuda, not {device.type}; move the model to the cpu")


@functools.cache
def _cpu_plan() -> BuildPlan:
    return cxx.recipe()


@functools.cache
def _main_library(capability: Capability | None) -> Library:
    if capability is None:
        return open_library(_cpu_plan(), cuda=False)
    return nvcc.try_each_for_torch(capability, lambda plan: open_library(plan, cuda=True))


@functools.cache
def _cell_library(cell: str, capability: Capability | None) -> Library:
    if capability is None:
        return open_library(for_cell(_cpu_plan(), cxx.CELL_SOURCE, cell), cuda=False)
    return nvcc.try_each_for_torch(
        capability, lambda plan: open_library(for_cell(plan, nvcc.CELL_SOURCE, cell), cuda=True)
    )


def has_fast_bfloat16() -> bool:
    """Returns whether the CPU kernels can multiply in bfloat16. Otherwise they stay in float32."""
    return bool(_main_library(None).functions.wordlm_has_bfloat16())


def has_tiles() -> bool:
    """Returns whether the CPU kernels multiply on Intel's matrix units. An old compiler cannot build them so."""
    return bool(_main_library(None).functions.wordlm_has_tiles())
