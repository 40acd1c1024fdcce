"""Builds for a GPU with the first nvcc that serves the card, the driver and torch's cuBLAS."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan, CompilerError, is_built
from lm.kernels.cxx import find_compiler
from lm.system.errors import BuildError, warn

Version = tuple[int, int]
T = TypeVar("T")

OLDEST = (7, 5)
CELL_SOURCE = SOURCES / "cuda" / "layer.cu"
# From 2.42, glibc's GNU extensions declare rsqrt and others in a way that clashes with CUDA's headers.
_WITHOUT_GNU_EXTENSIONS = ["-U_GNU_SOURCE", "-D_DEFAULT_SOURCE"]
_UNSUPPORTED_HOST = re.compile(r"unsupported [\w ]+ version! (?:gcc versions later than (\d+)|.*?less than (\d+))")


class Compiler(NamedTuple):
    path: Path
    version: Version
    architectures: list[str]  # such as sm_90

    def __str__(self) -> str:
        major, minor = self.version
        return f"nvcc {major}.{minor} at {self.path}"


def _pip_folders() -> list[Path]:
    """Returns the folders in which NVIDIA's wheels are installed."""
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
    try:
        return subprocess.run([nvcc, option], capture_output=True, text=True, errors="replace").stdout
    except OSError:  # the file cannot be run on this machine
        return ""


def _version_in(text: str) -> Version:
    found = re.search(r"(\d+)\.(\d+)", text)
    return (int(found[1]), int(found[2])) if found else (0, 0)


def _describe(nvcc: Path) -> Compiler:
    version = _version_in(_ask(nvcc, "--version").partition("release")[2])
    return Compiler(nvcc, version, _ask(nvcc, "--list-gpu-code").split())


def driver_version() -> Version | None:
    """Returns the newest CUDA version that the driver supports, or None if the driver cannot be loaded."""
    number = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(number))
    except OSError:
        return None
    return number.value // 1000, number.value % 1000 // 10


def _torchs_version() -> Version:
    return _version_in(torch.version.cuda or "13.0")


def find_compilers() -> list[Compiler]:
    """Returns every nvcc on this machine, with that of torch's own CUDA version first, and then the nearest."""
    major, minor = _torchs_version()
    compilers = [_describe(path) for path in _nvcc_paths()]
    return sorted(compilers, key=lambda found: (abs(found.version[0] - major), abs(found.version[1] - minor)))


def known_fault(compiler: Compiler, capabilities: Sequence[Version]) -> str | None:
    """Returns why the compiler cannot serve these cards, or None if no fault shows without compiling."""
    if not compiler.architectures:
        return "does not run"
    for major, minor in capabilities:
        if f"sm_{major}{minor}" not in compiler.architectures:
            return f"cannot compile for sm_{major}{minor}"
    driver = driver_version()
    if driver is not None and compiler.version[0] > driver[0]:  # within one major version, a newer one's code runs
        return "is too new for this driver"
    return None


def try_each(capabilities: Sequence[Version], cublas: Path, use: Callable[[BuildPlan], T]) -> T:
    """Calls `use` with each compiler's plan until one builds. If none does, the error has the fault of each."""
    faults = []
    plans = []
    for compiler in find_compilers():
        if fault := known_fault(compiler, capabilities):
            faults.append(f"{compiler} {fault}")
        else:
            plans.append((compiler, recipe(compiler, capabilities, cublas)))
    plans.sort(key=lambda pair: not is_built(pair[1]))  # so that later runs do not repeat the failures

    cure = f"install one with `{_install_command(_torchs_version())}`"
    failures: list[str] = []
    for compiler, plan in plans:
        if failures:
            warn(f"{failures[-1]}; trying {compiler}")
        try:
            return use(plan)
        except CompilerError as error:
            failures.append(f"{compiler} {_cause_of(error, compiler)}")
            if _UNSUPPORTED_HOST.search(error.output):
                cure = "install such a compiler and name it with CXX="
        except BuildError as error:
            if not is_built(plan):  # the cache is at fault, and not this compiler
                raise
            failures.append(f"{compiler}: {error.problem.rpartition(';')[0]}")
    tried = "; ".join([*failures, *faults]) or "none was found"
    raise BuildError(f"the fused kernels need a working nvcc on a GPU ({tried}); {cure}")


def _cause_of(error: CompilerError, compiler: Compiler) -> str:
    """Explains a failed build's output, in words that end a sentence about the compiler."""
    if host := _UNSUPPORTED_HOST.search(error.output):
        return f"needs GCC {host[1]} or older" if host[1] else f"needs a Clang older than {host[2]}"
    if re.search(r"Unsupported \.version|__cudaLaunch", error.output):
        return "has parts of different CUDA versions"
    major, _ = _torchs_version()
    if compiler.version[0] != major and re.search(r"cublas\w*\.h\(\d+\): error", error.output):
        return f"cannot read the headers of torch's cuBLAS, which is for CUDA {major}"
    if header := re.search(r"fatal error: '?([\w./]+)'?:? (No such file|file not found)", error.output):
        return f"lacks the header {header[1]}"
    return f"failed as {error.log} shows"


def _install_command(version: Version) -> str:
    major, minor = version
    if major < 13:  # those wheels hold no compiler driver
        return f"conda install -c conda-forge cuda-nvcc={major}.{minor}"
    return f"pip install 'cuda-toolkit[nvcc,nvvm,crt,cccl,cudart]=={major}.{minor}.*'"


def recipe(compiler: Compiler, capabilities: Sequence[Version], cublas: Path, flags: Sequence[str] = ()) -> BuildPlan:
    """Returns the plan that builds the main CUDA library with this compiler, for these cards.

    `cublas` is the shared library to link with; its headers lie in ../include, or in nvcc's own.
    """
    nvcc = compiler.path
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


def try_each_for_torch(capability: Version, use: Callable[[BuildPlan], T]) -> T:
    """Does `try_each` with the cuBLAS that torch has loaded, since the kernels are given torch's handle."""
    if capability < OLDEST:
        major, minor = capability
        raise BuildError(f"the fused kernels need compute capability 7.5, not {major}.{minor}; choose a newer GPU")
    return try_each([capability], _loaded_cublas(), use)


def _loaded_cublas() -> Path:
    torch.cuda.current_blas_handle()  # makes torch load it
    maps = Path("/proc/self/maps")
    if maps.exists():
        loaded = re.search(r" (/.*/libcublas\.so[.\d]*)$", maps.read_text(), re.M)
        if loaded:
            return Path(loaded[1])
    raise BuildError("the fused kernels need Linux, and a torch that loads cuBLAS as a shared library; install PyPI's")
