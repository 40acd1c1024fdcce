"""The route on which a CPU's large products go to PyTorch, and the rule that chooses it."""

from types import SimpleNamespace
from unittest import mock

import pytest
import torch

import lm
from lm.bench.selfcheck import error
from lm.kernels import library, products
from lm.kernels.library import Library
from lm.system import hardware
from tests import references
from tests.rnn.test_backends import assert_agree
from tests.support import arguments, assert_same_weights, losses, refusal, train

CPU = torch.device("cpu")


@pytest.fixture
def kernels(monkeypatch):
    """Forces the route, and returns the names of the kernels that are called on it."""
    monkeypatch.setenv("WORDLM_PRODUCTS", "torch")
    names, call = set(), Library.call
    monkeypatch.setattr(Library, "call", lambda self, name, *rest: (names.add(name), call(self, name, *rest))[1])
    return names


@pytest.fixture
def torchs_products(monkeypatch):
    spy = mock.Mock(wraps=products.multiply_in_torch)
    monkeypatch.setattr(products, "multiply_in_torch", spy)
    return spy


@pytest.mark.parametrize(
    "options",
    [
        {"bidirectional": True, "num_layers": 2},
        {"cell": "GRU", "hidden": 33, "steps": 1},
        {"lengths": [1, 5, 3]},
        {"zoneout_h": 0.3, "weight_drop": 0.2, "bias": False},
    ],
    ids=str,
)
def test_a_layer_agrees_with_unrolled(options, kernels, torchs_products):
    assert_agree(["fused"], **options)
    assert torchs_products.called == ("lengths" not in options), "only our own products skip the padding"


def test_a_projected_layer_is_torchs(kernels, torchs_products):
    ours, stock = lm.rnn.LSTM(4, 7, proj_size=3, backend="fused"), torch.nn.LSTM(4, 7, proj_size=3)
    stock.load_state_dict(ours.state_dict())
    x = torch.randn(5, 2, 4)
    found, expected = (torch.autograd.grad(each(x)[0].sin().sum(), list(each.parameters())) for each in (ours, stock))
    assert error(found, expected) < 1e-5
    assert torchs_products.called


@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 1, "width": 1, "words": 2},
        {"tokens": 70, "width": 7, "words": 70_001},  # in three chunks
        {"tokens": 40, "width": 33, "words": 701, "spread": 100},
        {"tokens": 531, "width": 33, "words": 701, "adversarial": 0.05, "extra": True},
        {"tokens": 531, "width": 33, "words": 701, "sampled": 250, "adversarial": 0.05, "sparse": True},
    ],
    ids=str,
)
def test_the_head_matches_cross_entropy(case, kernels, threads):
    threads(3)
    references.check_head(CPU, True, **case)
    assert kernels == {"softmax"}


def test_the_head_in_bfloat16(kernels):
    with torch.autocast("cpu"):
        references.check_head(CPU, True, 301, 33, 701, tolerance=4 * torch.finfo(torch.bfloat16).eps)
    assert kernels == {"softmax"}


@pytest.mark.parametrize(("precision", "tolerance"), [("32-true", 1e-4), ("bf16-mixed", 0.02)])
@pytest.mark.usefixtures("logged")
def test_a_run_is_replayed_exactly_and_follows_one_on_our_products(
    precision, tolerance, text, tmp_path, kernels, monkeypatch
):
    recipe = ["model=quick", "model.embedding_size=8", "model.sampled_words=9", "trainer.max_steps=8"]
    recipe.append(f"trainer.precision={precision}")
    replayed, eager = (train(tmp_path / name, text, *recipe, f"cuda_graph={name}") for name in ("true", "false"))
    assert_same_weights(replayed, eager)
    assert {"forward", "backward", "softmax"} <= kernels and not kernels & {"product", "head"}
    monkeypatch.setenv("WORDLM_PRODUCTS", "wordlm")
    assert losses(replayed) == pytest.approx(losses(train(tmp_path / "own", text, *recipe)), rel=tolerance)


@pytest.mark.parametrize(
    ("system", "machine", "features", "route", "to_torch", "precision"),
    [
        ("linux", "x86_64", "", "auto", [], "32-true"),
        ("linux", "x86_64", "avx512", "auto", [], "bf16-mixed"),
        ("linux", "x86_64", "avx512 amx", "auto", [torch.bfloat16], "bf16-mixed"),
        ("linux", "x86_64", "avx512 amx built_for_tiles", "auto", [], "bf16-mixed"),
        ("linux", "x86_64", "avx512 amx", "wordlm", [], "bf16-mixed"),
        ("linux", "x86_64", "", "torch", [torch.float32, torch.bfloat16], "32-true"),
        ("linux", "aarch64", "", "auto", [], "32-true"),
        ("linux", "aarch64", "arm_bf16", "auto", [torch.bfloat16], "bf16-mixed"),
        ("darwin", "arm64", "arm_bf16", "auto", [torch.float32], "32-true"),
    ],
)
def test_the_route_and_the_precision_follow_the_cpus_features(
    system, machine, features, route, to_torch, precision, monkeypatch
):
    monkeypatch.setenv("WORDLM_PRODUCTS", route)
    monkeypatch.setattr(library, "has_tiles", lambda: "built_for_tiles" in features)
    monkeypatch.setattr(hardware, "matrix_unit_type", hardware.matrix_unit_type.__wrapped__)
    monkeypatch.setattr(hardware, "sys", SimpleNamespace(platform=system))
    monkeypatch.setattr(hardware, "platform", SimpleNamespace(machine=lambda: machine))
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: "amx" in features)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: "avx512" in features)
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: "arm_bf16" in features, raising=False)
    dtypes = [torch.float32, torch.bfloat16]
    assert [dtype for dtype in dtypes if products.go_to_torch(dtype, 700, 650, 650)] == to_torch
    assert route == "torch" or not any(products.go_to_torch(dtype, 1, 650, 650) for dtype in dtypes)
    assert lm.compose("model=quick", "trainer.accelerator=cpu").trainer.precision == precision


def test_an_unknown_route_is_refused(text, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_PRODUCTS", "amx")
    assert "use auto, torch or wordlm" in refusal("train", *arguments(tmp_path / "run", text))
    assert not (tmp_path / "run").exists()
