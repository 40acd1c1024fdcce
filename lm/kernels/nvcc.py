"""Chooses an nvcc that suits the card, the driver and torch, and finds cuBLAS."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch

from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan
from lm.kernels.cxx import find_compiler
from lm.system.errors import BackendError

Version = tuple[int, int]

OLDEST = (7, 5)
CELL_SOURCE = SOURCES / "cuda" / "layer.cu"
# From 2.42, glibc's GNU extensions declare rsqrt and others in a way that clashes with CUDA's headers.
_WITHOUT_GNU_EXTENSIONS = ["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"]


class Compiler(NamedTuple):
    path: Path
    version: Version
    architectures: list[str]  # such as sm_90


def _pip_folders() -> list[Path]:
    """Where NVIDIA's wheels put themselves."""
    return [folder for entry in sys.path for folder in sorted(Path(entry).glob("nvidia/*"))]


def _nvcc_paths() -> list[Path]:
    if "CUDACXX" in os.environ:
        names = [os.environ["CUDACXX"]]
    else:
        homes = [os.environ.get("CUDA_HOME"), *_pip_folders(), sys.prefix, *sorted(Path("/usr/local").glob("cuda*"))]
        folders = [*(f"{home}/bin" for home in homes if home), *os.get_exec_path()]
        names = [os.path.join(folder, "nvcc") for folder in folders]
    return list(dict.fromkeys(Path(found) for name in names if (found := shutil.which(name))))


def _ask(nvcc: Path, option: str) -> str:
    return subprocess.run([nvcc, option], capture_output=True, text=True, errors="replace").stdout


def _version_in(text: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _describe(nvcc: Path) -> Compiler:
    version = _version_in(_ask(nvcc, "--version").partition("release")[2])
    return Compiler(nvcc, version, _ask(nvcc, "--list-gpu-code").split())


def driver_version() -> Version | None:
    """The newest CUDA that the driver knows."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return number.value // 1000, number.value % 1000 // 10


def _fault(compiler: Compiler, capabilities: Sequence[Version], driver: Version | None) -> str | None:
    name = "nvcc {}.{}".format(*compiler.version)
    for major, minor in capabilities:
        if f"sm_{major}{minor}" not in compiler.architectures:
            return f"{name} at {compiler.path} cannot compile for sm_{major}{minor}"
    if driver is not None and compiler.version[0] > driver[0]:  # within one major version, a newer one's code runs
        return f"{name} at {compiler.path} is too new for this driver"
    return None


def choose_nvcc(capabilities: Sequence[Version]) -> Compiler:
    """Of those that can serve, the one of torch's own CUDA version, or else the nearest."""
    wanted = _version_in(torch.version.cuda or "13.0")
    driver = driver_version()
    compilers = [_describe(path) for path in _nvcc_paths()]
    usable = [compiler for compiler in compilers if _fault(compiler, capabilities, driver) is None]
    if usable:
        return min(usable, key=lambda found: (abs(found.version[0] - wanted[0]), abs(found.version[1] - wanted[1])))
    cause = f", and {_fault(compilers[0], capabilities, driver)}" if compilers else ""
    raise BackendError(
        f"backend=fused needs nvcc on a GPU{cause}; install it with `{_install_command(wanted)}`, or use backend=cudnn"
    )


def _install_command(version: Version) -> str:
    major, minor = version
    if major < 13:  # those wheels hold no compiler driver
        return f"conda install -c conda-forge cuda-nvcc={major}.{minor}"
    return f"pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={major}.{minor}.*'"


def recipe(capabilities: Sequence[Version], cublas: Path, flags: Sequence[str] = ()) -> BuildPlan:
    """`cublas` is the shared library to link with; its headers lie in ../include, or in nvcc's own."""
    nvcc = choose_nvcc(capabilities).path
    host_compiler = find_compiler()[-1]
    targets = [f"-gencode=arch=compute_{major}{minor},code=sm_{major}{minor}" for major, minor in capabilities]
    common = [str(nvcc), "-ccbin", host_compiler, *targets, "-Xcompiler", "-fPIC"]
    headers = cublas.parent.parent / "include"
    # As a system folder it comes after nvcc's own, which must supply the runtime's headers.
    include = ["-isystem", str(headers)] if (headers / "cublas_v2.h").exists() else []
    return BuildPlan(
        name="CUDA",
        sources=sorted(set((SOURCES / "cuda").glob("*.cu")) - {CELL_SOURCE}),
        compile=[*common, "-std=c++17", "-O3", *_WITHOUT_GNU_EXTENSIONS, *include, *flags],
        link=[*common, "-shared"],
        libraries=[f"-L{nvcc.parent.parent / 'lib'}", f"-L{cublas.parent}", f"-l:{cublas.name}"],
        toolchain=_ask(nvcc, "--version"),
    )


def recipe_for_torch(capability: Version) -> BuildPlan:
    """Links with the cuBLAS that torch has loaded, since the kernels are given torch's handle."""
    if capability < OLDEST:
        raise BackendError(
            f"backend=fused needs compute capability 7.5 and this GPU has {capability}; use backend=cudnn"
        )
    choose_nvcc([capability])
    return recipe([capability], _loaded_cublas())


def _loaded_cublas() -> Path:
    torch.cuda.current_blas_handle()  # makes torch load it
    maps = Path("/proc/self/maps")
    if maps.exists():
        loaded = re.search(r" (/.*/libcublas\.so[.\d]*)$", maps.read_text(), re.M)
        if loaded:
            return Path(loaded[1])
    raise BackendError("backend=fused needs a torch that loads cuBLAS as a shared library on Linux; use backend=cudnn")
