"""Finds nvcc and cuBLAS, and the flags for a GPU."""

import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan
from lm.kernels.cxx import find_compiler
from lm.system.errors import BackendError

OLDEST = (7, 5)
CELL_SOURCE = SOURCES / "cuda" / "layer.cu"


def _pip_folders() -> list[Path]:
    """Where NVIDIA's wheels put themselves."""
    return [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]


def _nvcc_candidates() -> list[str]:
    if "CUDACXX" in os.environ:
        return [os.environ["CUDACXX"]]
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda", *_pip_folders()]
    return ["nvcc", *(f"{home}/bin/nvcc" for home in homes if home)]


def find_nvcc() -> Path:
    for candidate in _nvcc_candidates():
        found = shutil.which(candidate)
        if found:
            return Path(found)
    version = torch.version.cuda or "13.0"
    install = f"pip install 'cuda-toolkit[nvcc,cccl,cudart]=={version}.*'"
    if int(version.split(".")[0]) < 13:  # those wheels hold no compiler driver
        install = f"conda install -c conda-forge cuda-nvcc={version}"
    raise BackendError(f"backend=fused needs nvcc on a GPU; install it with `{install}`, or use backend=cudnn")


def recipe(capabilities: Sequence[tuple[int, int]], cublas: Path, flags: Sequence[str] = ()) -> BuildPlan:
    """`cublas` is the shared library to link with; its headers lie in ../include, or in nvcc's own."""
    nvcc = find_nvcc()
    host_compiler = find_compiler()[-1]
    version = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
    targets = [f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in capabilities]
    common = [str(nvcc), "-ccbin", host_compiler, *targets, "-Xcompiler", "-fPIC"]
    headers = cublas.parent.parent / "include"
    # After nvcc's own folders, which must supply the runtime's headers.
    include = ["-Xcompiler", f"-idirafter{headers}"] if (headers / "cublas_v2.h").exists() else []
    return BuildPlan(
        name="CUDA",
        sources=sorted(set((SOURCES / "cuda").glob("*.cu")) - {CELL_SOURCE}),
        compile=[*common, "-std=c++17", "-O3", *include, *flags],
        link=[*common, "-shared"],
        libraries=[f"-L{nvcc.parent.parent / 'lib'}", f"-L{cublas.parent}", f"-l:{cublas.name}"],
        toolchain=version,
    )


def recipe_for_torch(capability: tuple[int, int]) -> BuildPlan:
    """Links with the cuBLAS that torch has loaded, since the kernels are given torch's handle."""
    if capability < OLDEST:
        raise BackendError(
            f"backend=fused needs compute capability 7.5 and this GPU has {capability}; use backend=cudnn"
        )
    find_nvcc()
    return recipe([capability], _loaded_cublas())


def _loaded_cublas() -> Path:
    torch.cuda.current_blas_handle()  # makes torch load it
    maps = Path("/proc/self/maps")
    if maps.exists():
        loaded = re.search(r" (/.*/libcublas\.so[.\d]*)$", maps.read_text(), re.M)
        if loaded:
            return Path(loaded[1])
    raise BackendError("backend=fused needs a torch that loads cuBLAS as a shared library on Linux; use backend=cudnn")
