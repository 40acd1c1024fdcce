"""The CUDA kernels against their references, on a GPU or through the host shim."""

import itertools
import shutil

import pytest
import torch

from lm import rnn
from lm.bench.selfcheck import MULTIPLE, Case, error, layer_results
from lm.kernels import abi, cuda_graphs, cuda_loops, library
from lm.kernels.library import Library
from lm.launch.gpu_check import Arithmetic, check_backend
from lm.ops.update import Rule, Slot, update
from lm.rnn.backends import loop_choice
from lm.rnn.cells import BUILT_IN
from lm.system import hardware
from lm.system.errors import UserError
from tests import random_cells, references
from tests.cuda import host
from tests.support import recipe, use_cell_builds

pytestmark = pytest.mark.gpu
CPU = torch.device("cpu")
RECURRENT_CELLS = [name for name, cell in BUILT_IN.items() if getattr(cell, "recurrent", False)]
CASES = [
    case
    for cell in ("lstm", "gru")
    for case in (
        Case(cell, 1, 1, 1, 1),
        Case(cell, 3, 5, 7, 33, scale=30),
        Case(cell, 3, 3, 4, 7, layers=2, bidirectional=True, lengths=True, zoneout=True),
    )
]
CASES += [
    Case("lstm", 3, 3, 4, 7, layers=2, bidirectional=True, lengths=True, zoneout=True, proj_size=5),
    Case("sru", 3, 3, 4, 7, bidirectional=True, lengths=True, zoneout=True),
]


@pytest.fixture(params=["general", "persistent"])
def path(request, monkeypatch):
    monkeypatch.setenv("WORDLM_PERSISTENT", str(int(request.param == "persistent")))
    return request.param


@pytest.fixture
def persistent_launches(cuda_kernels, monkeypatch):
    """Forces the persistent loop, and lists the layers that take it."""
    monkeypatch.setenv("WORDLM_PERSISTENT", "1")
    taken = []
    call = Library.call

    def listing(self, name, struct, device):
        if getattr(struct, "persistent", False):
            taken.append(name)
        call(self, name, struct, device)

    monkeypatch.setattr(Library, "call", listing)
    return taken


def allow(dtype, device):
    """float32 stands for TF32."""
    if device.type == "cuda" and dtype != torch.float16 and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has tensor cores only for float16")
    hardware.set_tf32(dtype == torch.float32)


def persistent_error(case, dtype, device):
    """In units of the operands' rounding."""
    allow(dtype, device)
    with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
        found = layer_results(case, "fused", torch.float32, device)
    rounding = torch.finfo(torch.float16 if dtype == torch.float32 else dtype).eps  # TF32 has as many digits
    return error(found, layer_results(case, "unrolled", torch.float64, CPU)) / rounding


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "case",
    [
        Case("lstm", 4, 17, 5, 33),
        Case("lstm", 1, 1, 1, 1),
        Case("gru", 3, 3, 4, 37, bidirectional=True, lengths=True, zoneout=True),
    ],
    ids=str,
)
def test_the_persistent_loop_is_right_to_its_operands_rounding(case, dtype, persistent_launches, device):
    assert persistent_error(case, dtype, device) < 2
    assert set(persistent_launches) == {"forward", "backward"}


FAULTS = {
    "layout": ("tensor_cores.h", "Element, wmma::row_major> left", "Element, wmma::col_major> left"),
    "h": ("persistent.h", "cooperative_groups::this_grid().sync();  // h is whole", "__syncthreads();"),
    "sums": ("persistent.h", "__syncthreads();  // the sums are whole", ""),
    "gradients": ("persistent.h", "__syncthreads();  // the gradients are whole", ""),
    "shares": ("persistent.h", "cooperative_groups::this_grid().sync();  // every share", "__syncthreads();  //"),
}


@pytest.fixture
def plant(shim, monkeypatch, tmp_path):
    """Builds the cells' kernels from a copy of the source with a fault."""
    if shim is None:
        pytest.skip("tests the shim")

    def build_with(fault):
        name, right, wrong = FAULTS[fault]
        folder = shutil.copytree(abi.SOURCES, tmp_path / "csrc") / "cuda"
        assert (folder / name).read_text().count(right) == 1
        (folder / name).write_text((folder / name).read_text().replace(right, wrong))
        (folder / "layer.cu").write_text(
            f"// {FAULTS[fault]}\n{(folder / 'layer.cu').read_text()}"
        )  # its own cache key
        use_cell_builds(monkeypatch, host.plan(), folder / "layer.cu", cuda=True)

    return build_with


@pytest.mark.parametrize("fault", FAULTS)
def test_the_shim_exposes_a_planted_fault(fault, plant, persistent_launches, device):
    plant(fault)
    assert persistent_error(Case("lstm", 4, 17, 5, 33), torch.float16, device) > 20


@pytest.fixture
def choose(cuda_kernels, device, monkeypatch, tmp_path):
    monkeypatch.delenv("WORDLM_PERSISTENT", raising=False)
    monkeypatch.setattr(loop_choice, "cache_folder", lambda: tmp_path)
    monkeypatch.setattr(loop_choice, "_STEPS", 2)
    monkeypatch.setattr(cuda_loops, "chosen", {})
    half = abi.PRECISIONS.index(torch.float16)

    def for_cell(name):
        loop_choice.forget()
        shape = cuda_loops.LoopShape(None, device, half, 3, 19)
        loop_choice.choose_time_loop(BUILT_IN[name], loop_choice._random_call(BUILT_IN[name], shape, 1))
        (choice,) = loop_choice.choices()
        assert list(cuda_loops.chosen.values())[-1] == choice["loop"]
        return choice

    yield for_cell
    loop_choice.forget()


@pytest.mark.parametrize("cell", RECURRENT_CELLS)
def test_both_loops_pass_their_trial_for_every_cell(cell, choose):
    before = torch.get_rng_state()
    choice = choose(cell)
    assert not choice["wrong"] and choice["loop"] == min(choice["milliseconds"], key=choice["milliseconds"].get)
    assert torch.equal(before, torch.get_rng_state())


def test_one_wrong_unit_or_row_among_many_is_a_large_error():
    expected = [torch.randn(4, 20, 650), torch.randn(4, 20, 16), torch.randn(20, 650)]
    for part, place in ((0, (..., 7)), (2, 3)):
        found = [values.clone() for values in expected]
        found[part][place] = 0
        assert loop_choice.largest_error(found, expected) > 0.5


def test_a_wrong_loop_is_never_chosen_and_is_reported_each_time(plant, choose, capsys):
    plant("layout")
    for _ in range(2):
        assert choose("lstm")["loop"] == "general"
        assert "warning: the persistent time loop is WRONG" in capsys.readouterr().err


@pytest.mark.parametrize("cell", RECURRENT_CELLS)
def test_the_persistent_loop_takes_every_cell(cell, persistent_launches, device):
    assert persistent_error(Case(cell, 3, 3, 4, 19), torch.float16, device) < 4
    assert persistent_launches == ["forward", "backward"]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_layers_match_unrolled_in_float64(case, device):
    expected = layer_results(case, "unrolled", torch.float64, CPU)
    assert error(layer_results(case, "fused", torch.float64, device), expected) < 1e-12
    yardstick = error(layer_results(case, "unrolled", torch.float32, device), expected)
    assert error(layer_results(case, "fused", torch.float32, device), expected) < MULTIPLE * max(yardstick, 1e-7)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_cell_has_autograds_outputs_and_gradients(seed, device):
    random_cells.check_random_cell(seed, device=device)


@pytest.mark.parametrize(("cell", "proj_size"), [("lstm", 0), ("lstm", 5), ("gru", 0), ("sru", 0)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_as_accurate_as_unrolled_in_that_precision(cell, proj_size, dtype, path, device):
    if dtype == torch.bfloat16 and device.type == "cuda" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bfloat16")
    case = Case(cell, 4, 3, 8, 9, bidirectional=True, lengths=True, zoneout=True, proj_size=proj_size)
    expected = layer_results(case, "unrolled", torch.float64, CPU)
    yardstick = error(layer_results(case, "unrolled", dtype, device), expected)
    assert error(layer_results(case, "fused", dtype, device), expected) < 2 * yardstick


@pytest.mark.parametrize(("gate", "squash"), [("hard_sigmoid", "relu"), ("tanh", "sigmoid")])
def test_activations_rates_and_nan_padding(gate, squash, device):
    options = {"gate_activation": gate, "cell_activation": squash, "zoneout_h": 0.2, "zoneout_c": 0.4, "bias": False}
    results = []
    for backend in ("fused", "unrolled"):
        torch.manual_seed(0)
        layer = rnn.LSTM(3, 5, backend=backend, **options).double().eval().to(device)
        x = torch.randn(3, 2, 3, dtype=torch.float64).to(device)
        x[1:, 0] = torch.nan
        output, (h, c) = layer(x.requires_grad_(), lengths=[1, 3])
        results.append([output, h, c, *torch.autograd.grad(output.square().sum() + c.sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    ("case", "tf32"),
    [
        (Case("lstm", 2, 2, 3, 7), False),
        (Case("lstm", 2, 2, 3, 7, proj_size=5), True),
        (Case("sru", 2, 2, 3, 7, zoneout=True), True),
    ],
)
def test_a_layer_that_the_persistent_loop_cannot_take_goes_the_general_way(case, tf32, persistent_launches, device):
    hardware.set_tf32(tf32)
    expected = layer_results(case, "unrolled", torch.float64, CPU)
    assert error(layer_results(case, "fused", torch.float32, device), expected) < 2e-3
    assert not persistent_launches


def test_a_layer_too_wide_for_shared_memory_is_not_persistent(cuda_kernels, device):
    kernels = library.cell_library_for(BUILT_IN["lstm"].source(), device)
    half = abi.PRECISIONS.index(torch.float16)
    fits = [cuda_loops.can_be_persistent(cuda_loops.LoopShape(kernels, device, half, 2, width)) for width in (33, 9000)]
    assert fits == [True, False]


@pytest.mark.parametrize(("sampled", "spread"), list(itertools.product([0, 40], [0.5, 30])))
def test_head_matches_cross_entropy(sampled, spread, device):
    references.check_head(device, fused=True, tokens=5, width=7, words=300, sampled=sampled, spread=spread)


@pytest.mark.parametrize("sampled", [0, 40])
def test_the_adversarial_head(sampled, device):
    references.check_head(device, fused=True, tokens=5, width=7, words=300, sampled=sampled, adversarial=0.05)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_head_in_half_precision(dtype, device):
    with torch.autocast(device.type, dtype):
        references.check_head(device, fused=True, tokens=5, width=8, words=300, tolerance=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_update_matches_torch(optimizer, device):
    references.check_update(device, True, optimizer, shapes=[(70, 33), (5,), (1, 1)])


def test_update_reads_its_changing_fields_from_the_device(cuda_kernels, device):
    rule = Rule(1, 1.0, 0.1, 0.9, 0.99, 1e-8, correction1=0.3, correction2=0.2, average_share=0.4)
    stale = rule._replace(rate=9.0, correction1=1.0, correction2=1.0, average_share=1.0)
    values = torch.rand(5, 7, 3).to(device)
    expected, found = values.clone(), values.clone()
    update([Slot(*expected)], rule, fused=False)
    update([Slot(*found)], stale, fused=True, varying=rule.varying().to(device))
    for index in (0, 2, 3, 4):
        torch.testing.assert_close(found[index], expected[index])


def test_update_takes_more_parameters_than_one_launch_holds(device):
    references.check_update(device, True, "sgd", shapes=[(3,)] * 33, steps=1)


@pytest.mark.parametrize("fused", [True, False])
def test_update_refuses_a_non_finite_gradient(fused, device):
    references.check_refusal(device, fused)


NARROW = ["model=quick", "model.hidden_size=40", "model.embedding_size=8", "model.batch_size=5"]


@pytest.mark.parametrize("arithmetic", [Arithmetic(tf32=True), Arithmetic(torch.float16)], ids=str)
def test_the_check_before_a_run_takes_the_runs_loop_and_precision(arithmetic, persistent_launches, device):
    check_backend(recipe(*NARROW), "fused", device, device.type == "cuda", arithmetic)  # raises on a difference
    assert set(persistent_launches) == {"forward", "backward"}


def test_the_check_before_a_run_refuses_a_fault_in_the_persistent_loop(plant, persistent_launches, device):
    plant("layout")
    with pytest.raises(UserError, match=r"differs from unrolled.* in TF32; use backend=cudnn"):
        check_backend(recipe(*NARROW), "fused", device, False, Arithmetic(tf32=True))


def test_a_loop_that_cannot_be_captured_is_reported(choose, monkeypatch, capsys):
    def refuse(device, work):
        raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(cuda_graphs, "captured", refuse)
    assert set(choose("lstm")["milliseconds"]) == {"general", "persistent"}
    assert "persistent time loop cannot be captured as a CUDA graph (RuntimeError: operation" in capsys.readouterr().err
