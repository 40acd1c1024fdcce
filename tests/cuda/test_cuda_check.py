"""make cuda-check: all that can be proved about the CUDA kernels without a GPU."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lm.kernels import cxx, nvcc
from lm.kernels.abi import SOURCES
from lm.kernels.build import BuildPlan, build
from lm.rnn import BackendError
from lm.system.cache import cache_folder

pytestmark = pytest.mark.cuda_check

ROOT = Path(__file__).parents[2]
SHIM = Path(__file__).parent / "shim"
CUBLAS = "nvidia-cublas==13.1.1.3"
STRICT = ["--Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage", "-Xcompiler=-Wall,-Werror"]


def skip_or_fail(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def fetch_cublas():
    folder = cache_folder() / CUBLAS.replace("==", "-")
    if not (folder / "complete").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, CUBLAS], check=True)
        (folder / "complete").touch()
    return next(folder.rglob("libcublas.so.13"))


def test_nvcc_builds_for_every_architecture_without_warnings_or_spills():
    try:
        nvcc.find_nvcc()
    except BackendError as error:
        skip_or_fail(f"the CUDA kernels were not compiled: {error}")
    cublas = fetch_cublas()
    path = build(nvcc.recipe([(7, 5), (8, 0), (9, 0), (12, 0)], cublas, STRICT))
    ctypes.CDLL(str(cublas))  # as torch would have
    library = ctypes.CDLL(str(path), os.RTLD_NOW)
    assert all(hasattr(library, f"wordlm_{name}") for name in ("forward", "backward", "head", "update"))


def test_the_same_source_is_right_on_the_host_under_sanitizers():
    compiler = cxx.find_compiler()

    def runtime(name):
        return subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()

    if not Path(runtime("libasan.so")).is_absolute():
        skip_or_fail("the CUDA kernels were not run on the host: that needs GCC's AddressSanitizer")
    command = [
        *compiler,
        "-std=c++17",
        "-O1",
        "-g",
        "-fPIC",
        "-fsanitize=address,undefined",
        "-fno-sanitize-recover=all",
    ]
    sources = [*sorted((SOURCES / "cuda").glob("*.cu")), SHIM / "shim.cpp"]
    headers = "".join(path.read_text() for path in sorted(SHIM.glob("*.h")))
    path = build(BuildPlan("shim", sources, [*command, f"-I{SHIM}", "-x", "c++"], [*command, "-shared"], [], headers))
    environment = os.environ | {
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "WORDLM_TEST_DEVICE": "cpu",
        "WORDLM_TEST_SHIM": str(path),
    }
    tests = [sys.executable, "-m", "pytest", "-x", "-q", "--capture=sys", "-m", "gpu", "tests/gpu/test_kernels.py"]
    assert subprocess.run(tests, cwd=ROOT, env=environment).returncode == 0
