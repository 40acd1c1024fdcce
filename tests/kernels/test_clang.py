"""make clang-check: the CPU kernels as a Mac builds them, with Clang and without OpenMP. Any warning fails."""

import dataclasses
import platform
import shutil

import pytest
import torch

import lm
from lm.bench import selfcheck
from lm.kernels import build, cxx, library
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import DefinedCell
from tests import random_cells, references, support

pytestmark = pytest.mark.clang_check
CPU = torch.device("cpu")
STRICT = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror"]  # all cells have one signature


def strict_plan(monkeypatch):
    if not shutil.which("clang++"):
        support.skip_or_fail("there is no clang++")
    monkeypatch.setenv("CXX", "clang++")
    plan = cxx.recipe()
    assert "-fopenmp" not in plan.compile
    return dataclasses.replace(plan, compile=[*plan.compile, *STRICT])


@pytest.fixture
def clang(monkeypatch):
    plan = strict_plan(monkeypatch)
    kernels = library.open_library(plan, cuda=False)
    monkeypatch.setattr(library, "library_for", lambda device: kernels)
    support.use_cell_builds(monkeypatch, plan, cxx.CELL_SOURCE, cuda=False)


@pytest.mark.parametrize("count", [1, 2, 5])
def test_layers_head_and_update_match_unrolled(count, clang, threads):
    threads(count)
    assert [row for row in selfcheck.check(CPU) if not row["ok"]] == []
    references.check_head(CPU, True, 301, 33, 700, sampled=100)
    references.check_update(CPU, True, "adamw", [(300, 33), (5,)], sparse=True)
    for has_beta in (False, True):
        references.check_matrix_scan("fused", (37, 2, 3, 20, 70), has_beta, has_beta, "mixed")


@pytest.mark.parametrize("name", [name for name, cell in BUILT_IN.items() if isinstance(cell, DefinedCell)])
def test_every_built_in_cell_matches_unrolled(name, clang):
    case = selfcheck.Case(name, 3, 5, 7, 33, lengths=True, zoneout=True)
    fused, unrolled = (selfcheck.layer_results(case, backend, torch.float64, CPU) for backend in ("fused", "unrolled"))
    assert selfcheck.error(fused, unrolled) < 1e-12


@pytest.mark.parametrize("seed", range(3))
def test_a_random_cell_has_autograds_outputs_and_gradients(seed, clang):
    random_cells.check_random_cell(seed)


@pytest.mark.usefixtures("logged")
def test_a_run_trains_and_decodes_as_unrolled_does(clang, text, tmp_path):
    runs = [support.train(tmp_path / name, text, f"backend={name}", "model.epochs=1") for name in ("fused", "unrolled")]
    assert support.losses(runs[0]) == pytest.approx(support.losses(runs[1]), rel=1e-4)
    torch.testing.assert_close(*(lm.load(runs[0], backend).start(3)[0] for backend in ("fused", "unrolled")))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="x86 flags")
@pytest.mark.parametrize("flags", ["-march=x86-64", "-march=cooperlake", "-march=sapphirerapids"])
def test_the_narrowest_and_the_widest_vectors_compile(flags, monkeypatch):
    """The second has AVX-512 and bfloat16, and the third AMX too. This CPU may lack them, so none is loaded."""
    monkeypatch.setenv("WORDLM_CPU_FLAGS", flags)
    plan = strict_plan(monkeypatch)
    assert b"wordlm_forward" in build.build(plan).read_bytes()
    cell = build.for_cell(plan, cxx.CELL_SOURCE, BUILT_IN["lstm"].source())
    assert b"wordlm_cell_forward" in build.build(cell).read_bytes()
