"""Building and caching the kernels, other instruction sets, and the buffer pool."""

import dataclasses
import os
import platform
import time

import pytest
import torch

from lm import rnn
from lm.bench import selfcheck
from lm.kernels import buffers, build, cxx, library
from tests import references, support
from tests.support import finish, start

BUILD = """
import pathlib, sys
from lm.kernels.build import BuildPlan, build
source = pathlib.Path(sys.argv[1])
print(build(BuildPlan("toy", [source], ["sh", str(source.with_suffix(".sh"))], ["g++", "-shared"], [], "")))
"""


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_CACHE", str(tmp_path / "cache"))
    (tmp_path / "toy.cpp").write_text('extern "C" int one() { return 1; }')
    return build.BuildPlan("toy", [tmp_path / "toy.cpp"], ["g++", "-fPIC"], ["g++", "-shared"], [], "")


@pytest.mark.slow
def test_a_killed_build_blocks_nobody_and_two_runs_share_one_build(toy, tmp_path):
    source, calls = toy.sources[0], tmp_path / "calls"
    source.with_suffix(".sh").write_text(f'echo call >> "{calls}"; sleep 1; exec g++ -fPIC "$@"')
    killed = start("-c", BUILD, source)
    while not calls.exists() and killed.poll() is None:
        time.sleep(0.02)
    killed.kill()
    finish(killed, -9)
    outputs = [finish(process) for process in [start("-c", BUILD, source) for _ in range(2)]]
    assert outputs[0][0] == outputs[1][0]
    assert calls.read_text().count("call") == 2
    assert sum("Compiling" in err for _, err in outputs) == 1


def test_the_cache_is_keyed_by_source_flags_and_toolchain(toy):
    variants = [toy, dataclasses.replace(toy, toolchain="other"), dataclasses.replace(toy, compile=["g++", "-O1"])]
    paths = {build.library_path(plan) for plan in variants}
    toy.sources[0].write_text("// changed")
    assert len(paths | {build.library_path(toy)}) == 4


def test_a_damaged_library_is_built_again(toy):
    build.build(toy).write_bytes(b"not a library")
    assert library.open_library(toy, cuda=False).functions.one() == 1


def test_a_failed_build_names_its_log_and_another_backend(toy):
    toy.sources[0].write_text("not C++")
    with pytest.raises(rnn.BackendError, match=r"\.log.*backend=cudnn"):
        build.build(toy)


def test_a_missing_compiler_gives_the_command_that_installs_one(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(rnn.BackendError, match=r"`.*install.*`.*backend=cudnn"):
        cxx.recipe()


@pytest.mark.parametrize(
    ("system", "machine", "flags"),
    [("linux", "x86_64", "-march=native"), ("linux", "aarch64", "-mcpu=native"), ("darwin", "arm64", "")],
)
def test_each_kind_of_machine_gets_flags_that_its_compilers_know(system, machine, flags, monkeypatch):
    monkeypatch.setattr("sys.platform", system)
    monkeypatch.setattr(platform, "machine", lambda: machine)
    assert cxx._flags_for_this_cpu() == flags


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 flags")
@pytest.mark.slow
@pytest.mark.parametrize("flags", ["-march=haswell", "-march=x86-64 -fno-openmp"])
def test_narrower_vectors_and_threads_without_openmp(flags, monkeypatch, threads):
    if "haswell" in flags and torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        pytest.skip("this CPU has no AVX2")
    monkeypatch.setenv("WORDLM_CPU_FLAGS", flags)
    kernels, cpu = library.open_library(cxx.recipe(), cuda=False), torch.device("cpu")
    monkeypatch.setattr(library, "library_for", lambda device: kernels)
    support.use_cell_builds(monkeypatch, cxx.recipe(), cxx.CELL_SOURCE, cuda=False)
    threads(2)
    assert [row for row in selfcheck.check(cpu) if not row["ok"]] == []
    references.check_head(cpu, True, 301, 33, 700, sampled=100)
    references.check_update(cpu, True, "adamw", [(300, 33), (5,)], sparse=True)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="no affinity here")
def test_threads_follow_torch_and_the_affinity(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: {0, 1, 2})
    for asked, used in ((2, 2), (8, 3)):
        monkeypatch.setattr(torch, "get_num_threads", lambda asked=asked: asked)
        assert library.thread_count() == used


def test_a_buffer_is_reused_only_after_its_last_view_has_gone():
    buffers.release()
    like = torch.zeros(1)
    view = buffers.empty((500, 500), like)[0]
    address, other = view.data_ptr(), buffers.empty((500, 500), like)
    assert other.data_ptr() != address
    del view
    assert buffers.empty((500, 500), like).data_ptr() == address


def test_a_weights_gradient_comes_from_the_pool_too():
    buffers.release()
    address = buffers.empty((500, 500), torch.zeros(1)).data_ptr()
    assert buffers.empty((500, 500), torch.nn.Parameter(torch.zeros(1))).data_ptr() == address


def test_a_library_that_was_cut_short_is_built_again(toy):
    path = build.build(toy)
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2])
    assert len(build.build(toy).read_bytes()) == len(whole)
