"""make cuda-dry-run: runs tests/cuda/test_dry_run.py with a CUDA build of torch on the null device."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from lm.kernels import cxx, nvcc
from lm.system.errors import UserError, one_line_errors

FOLDER = Path(__file__).parent


def build_null_device(folder: Path) -> Path:
    """It has the driver's name, since torch opens that library itself."""
    compiler = nvcc.find_compilers()[0].path
    library = folder / "libcuda.so.1"
    command = [
        compiler,
        "-ccbin",
        cxx.find_compiler()[-1],
        "-std=c++17",
        "-shared",
        "-cudart",
        "none",
        "-cudadevrt",
        "none",
    ]
    command += ["-Xcompiler", "-fPIC", "-Xlinker", f"-soname={library.name}"]
    subprocess.run([*command, FOLDER / "null_device.cpp", "-o", library], check=True)
    return library


def main() -> None:
    if torch.version.cuda is None:
        raise UserError(f"torch {torch.__version__} is not a CUDA build; give one with PYTHON=path/to/python")
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {
            "LD_PRELOAD": str(build_null_device(Path(folder))),
            # The kernels call the null device in place of a runtime of their own, so they get a cache of their own.
            "NVCC_APPEND_FLAGS": "-cudart none",
            "WORDLM_CACHE": str(Path(tempfile.gettempdir()) / f"wordlm-dry-run-{os.getuid()}"),
            "CUDA_VISIBLE_DEVICES": "0",
        }
        environment.pop("WORDLM_PERSISTENT", None)
        tests = [sys.executable, "-m", "pytest", "-m", "dry_run", FOLDER / "test_dry_run.py", *sys.argv[1:]]
        sys.exit(subprocess.run(tests, cwd=FOLDER.parents[1], env=environment).returncode)


if __name__ == "__main__":
    with one_line_errors():
        main()
