"""Builds the CUDA source for the host, against the shim and with sanitizers."""

import functools
from pathlib import Path

from lm.kernels import cxx, library, nvcc
from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan, build

SHIM = Path(__file__).parent / "shim"
FLAGS = ["-std=c++17", "-O1", "-g1", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def _plan(name, sources, libraries):
    command = [*cxx.find_compiler(), *FLAGS]
    headers = "".join(path.read_text() for path in sorted(SHIM.glob("*.h")))
    return BuildPlan(name, sources, [*command, f"-I{SHIM}", "-x", "c++"], [*command, "-shared"], libraries, headers)


def _runtime_plan():
    return _plan("shim-runtime", [SHIM / "shim.cpp"], [])


@functools.cache
def runtime():
    """The stand-in for CUDA's runtime, which the main library and every cell's are linked with."""
    return library.open_library(_runtime_plan(), cuda=True)


@functools.cache
def plan():
    sources = sorted(set((SOURCES / "cuda").glob("*.cu")) - {nvcc.CELL_SOURCE})
    return _plan("shim", sources, [str(build(_runtime_plan()))])
