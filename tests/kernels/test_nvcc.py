"""Choosing among CUDA compilers. They are stand-ins, which fail with the words of real ones."""

from pathlib import Path

import pytest
import torch

from lm.kernels import build, nvcc
from lm.rnn import BackendError
from lm.system import hardware
from lm.system.errors import UserError

SCRIPT = """#!/bin/sh
case $1 in
  --version) echo "release {version}, V"; exit ;;
  --list-gpu-code) echo {architectures}; exit ;;
esac
echo call >> "$0.calls"
if [ -n '{complaint}' ]; then echo '{complaint}' >&2; exit 1; fi
while [ "$1" != -o ]; do shift; done
echo "$0" > "$2"
"""
MIXED_WHEELS = "ptxas a.ptx, line 9; fatal   : Unsupported .version 9.4; current version is 9.0"
NEW_GCC = "error: #error -- unsupported GNU version! gcc versions later than 15 are not supported!"
NEW_CLANG = "error: -- unsupported clang version! clang version must be less than 21 and greater than 3.2 ."
NEW_CUBLAS = 'include/cublas_api.h(285): error: identifier "cudaEmulationSpecialValuesSupport" is undefined'
NO_CCCL = "cuda_fp16.h:4492:10: fatal error: nv/target: No such file or directory"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Adds a compiler to a machine whose torch and driver are for CUDA 13.0."""
    paths = []

    def add(version, complaint="", architectures="sm_90"):
        path = tmp_path / f"nvcc-{len(paths)}"
        path.write_text(SCRIPT.format(version=version, complaint=complaint, architectures=architectures))
        path.chmod(0o755)
        paths.append(path)
        return path

    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(nvcc, "_nvcc_paths", lambda: paths)
    monkeypatch.setattr(nvcc, "driver_version", lambda: (13, 0))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    return add


def builder_for(card=(9, 0)):
    library = nvcc.try_each([card], Path("lib/libcublas.so.13"), build.build)
    return Path(library.read_text().strip())


def test_the_compiler_nearest_to_torch_that_suits_the_card_and_the_driver_builds(install):
    old = install("11.8", architectures="sm_75 sm_90")
    install("14.0", architectures="sm_75 sm_90 sm_120")
    newer = install("13.2", architectures="sm_90 sm_120")
    torchs = install("13.0")
    assert [builder_for(card) for card in ((9, 0), (12, 0), (7, 5))] == [torchs, newer, old]


def test_the_next_compiler_is_tried_and_the_failure_is_not_repeated(install, capsys):
    broken = install("13.0", MIXED_WHEELS)
    install("13.0").write_bytes(b"for another machine")
    good = install("13.1")
    assert builder_for() == good
    assert f"{broken} has parts of different CUDA versions; trying nvcc 13.1 at {good}" in capsys.readouterr().err
    Path(f"{broken}.calls").unlink()
    assert builder_for() == good
    assert not Path(f"{broken}.calls").exists()


@pytest.mark.parametrize(
    ("version", "complaint", "cause", "cure"),
    [
        ("13.0", MIXED_WHEELS, "has parts of different CUDA versions", "cudart]==13.0.*"),
        ("13.0", NEW_GCC, "needs GCC 15 or older", "CXX="),
        ("13.0", NEW_CLANG, "needs a Clang older than 21", "CXX="),
        ("12.8", NEW_CUBLAS, "cannot read the headers of torch's cuBLAS, which is for CUDA 13", "cudart]==13.0.*"),
        ("13.0", NO_CCCL, "lacks the header nv/target", "cccl"),
        ("13.0", "something new", "failed as", "pip install"),
    ],
)
def test_when_none_serves_each_is_named_with_its_fault(version, complaint, cause, cure, install):
    too_new = install("14.0")
    failing = install(version, complaint)
    with pytest.raises(BackendError) as refusal:
        builder_for()
    faults, _, advice = str(refusal.value).rpartition("); ")
    assert f"nvcc {version} at {failing} {cause}" in faults
    assert f"nvcc 14.0 at {too_new} is too new for this driver" in faults
    assert cure in advice and advice.endswith("or use backend=cudnn")


def test_without_any_compiler_the_advice_suits_torchs_cuda(install, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.raises(BackendError, match=r"none was found.*`conda install -c conda-forge cuda-nvcc=12.8`"):
        builder_for()


@pytest.mark.parametrize(
    ("card", "compiled", "advice"),
    [
        ((6, 0), "sm_75 sm_80 sm_90 compute_90", "still has it.*backend=cudnn"),
        ((7, 0), "sm_75 sm_80 sm_90 compute_90", "still has it.*backend=cudnn"),
        ((12, 0), "sm_60 sm_70 sm_90", "newer CUDA"),
        ((7, 0), "sm_60 sm_70 sm_90", None),
        ((8, 9), "sm_75 sm_86 sm_90", None),
        ((12, 0), "sm_90 compute_90", None),
    ],
)
def test_a_card_that_torch_has_no_code_for_is_refused(card, compiled, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: card)
    monkeypatch.setattr(torch.cuda, "get_arch_list", compiled.split)
    if advice is None:
        assert hardware.find_device("cuda") == torch.device("cuda", 0)
    else:
        with pytest.raises(UserError, match=advice):
            hardware.find_device("cuda")
