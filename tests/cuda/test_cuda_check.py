"""make cuda-check: all that can be proved about the CUDA kernels without a GPU."""

import ctypes
import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import pytest

from lm.kernels import cxx, nvcc
from lm.kernels.build import build, for_cell
from lm.rnn import BackendError
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import DefinedCell
from lm.system.cache import cache_folder
from tests.random_cells import random_cell
from tests.support import skip_or_fail

pytestmark = pytest.mark.cuda_check

ROOT = Path(__file__).parents[2]
CUBLAS = "nvidia-cublas==13.1.1.3"
STRICT = ["--Werror=all-warnings", "-Xptxas=--warn-on-spills,--warn-on-local-memory-usage", "-Xcompiler=-Wall,-Werror"]
OTHER_CELLS = [name for name, cell in BUILT_IN.items() if isinstance(cell, DefinedCell) and name != "lstm"]


def fetch_cublas():
    folder = cache_folder() / CUBLAS.replace("==", "-")
    if not (folder / "complete").exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--upgrade"]
        subprocess.run([*pip, "--target", folder, CUBLAS], check=True)
        (folder / "complete").touch()
    return next(folder.rglob("libcublas.so.13"))


def nvcc_plan(architectures, cublas=None):
    if not nvcc.find_compilers():
        skip_or_fail("the CUDA kernels were not compiled: there is no nvcc")
    cublas = cublas or fetch_cublas()
    ctypes.CDLL(str(cublas))  # as torch would have
    return nvcc.recipe(nvcc.find_compilers()[0], architectures, cublas, STRICT)


def assert_builds(plan, *names):
    library = ctypes.CDLL(str(build(plan)), os.RTLD_NOW)
    assert all(hasattr(library, f"wordlm_{name}") for name in names)


def test_nvcc_builds_for_every_architecture_without_warnings_or_spills():
    plan = nvcc_plan([(7, 5), (8, 0), (9, 0), (12, 0)])
    assert_builds(plan, "softmax", "update", "copy", "product")
    assert_builds(for_cell(plan, nvcc.CELL_SOURCE, BUILT_IN["lstm"].source()), "forward", "backward")


@pytest.mark.parametrize("name", [*OTHER_CELLS, "random"])
def test_nvcc_builds_generated_cells_without_warnings_or_spills(name):
    cell = random_cell(0) if name == "random" else BUILT_IN[name]
    assert_builds(for_cell(nvcc_plan([(9, 0)]), nvcc.CELL_SOURCE, cell.source()), "forward", "backward")


def test_nvcc_builds_where_paths_have_spaces(tmp_path):
    nvcc_plan([(9, 0)])
    cublas = fetch_cublas()
    (tmp_path / "my env").symlink_to(cublas.parents[1])
    assert_builds(nvcc_plan([(9, 0)], tmp_path / "my env/lib" / cublas.name), "product")


def test_nvcc_builds_with_a_glibc_that_declares_rsqrt(tmp_path):
    """As 2.42 does."""
    declaration = 'extern "C" double rsqrt(double) noexcept(true);'
    (tmp_path / "math.h").write_text(f"#include_next <math.h>\n#ifdef _GNU_SOURCE\n{declaration}\n#endif\n")
    plan = nvcc_plan([(9, 0)])
    newer = dataclasses.replace(plan, compile=[*plan.compile, "-isystem", str(tmp_path)])
    assert_builds(newer, "product")
    with pytest.raises(BackendError):
        build(dataclasses.replace(newer, compile=[word for word in newer.compile if word != "-U_GNU_SOURCE"]))


def test_the_same_source_is_right_on_the_host_under_sanitizers():
    compiler = cxx.find_compiler()

    def runtime(name):
        return subprocess.check_output([*compiler, f"-print-file-name={name}"], text=True).strip()

    if not Path(runtime("libasan.so")).is_absolute():
        skip_or_fail("the CUDA kernels were not run on the host: that needs GCC's AddressSanitizer")
    environment = os.environ | {
        "LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "WORDLM_TEST_DEVICE": "cpu",
        "WORDLM_TEST_SHIM": "1",
    }
    tests = [sys.executable, "-m", "pytest", "-x", "-q", "--capture=sys", "-m", "gpu", "tests/gpu/test_kernels.py"]
    assert subprocess.run(tests, cwd=ROOT, env=environment).returncode == 0
