"""Whole steps on the device: presets' sizes, graphs, precisions and resuming."""

import pytest
import torch

from lm.bench.selfcheck import MULTIPLE, Case, error, layer_results
from tests.support import assert_same_weights, losses, train

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("logged")]


@pytest.fixture
def on_device(device):
    return [f"trainer.accelerator={device.type}", "tf32=false", "model.dropout=0.3", "trainer.max_steps=30"]


@pytest.mark.parametrize("hidden", [200, 650, 1500])
def test_the_presets_widths_match_float64(hidden, device):
    case = Case("lstm", 8, 20, hidden, hidden)
    expected = layer_results(case, "unrolled", torch.float64, torch.device("cpu"))
    yardstick = error(layer_results(case, "stock", torch.float32, device), expected)
    assert error(layer_results(case, "fused", torch.float32, device), expected) < MULTIPLE * yardstick


@pytest.mark.parametrize("hidden", [200, 650, 1500])
def test_the_presets_widths_match_float64_in_the_persistent_loop(hidden, gpu, monkeypatch):
    monkeypatch.setenv("WORDLM_PERSISTENT", "1")
    case = Case("lstm", 8, 20, hidden, hidden)
    with torch.autocast("cuda", torch.float16):
        found = layer_results(case, "fused", torch.float32, gpu)
    expected = layer_results(case, "unrolled", torch.float64, torch.device("cpu"))
    assert error(found, expected) < 2 * torch.finfo(torch.float16).eps


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.vary_bptt=true", "model.loss=mean", "model.average=exponential"],
        ["model.vary_bptt=true", "backend=cudnn"],
        ["model.optimizer=adamw", "model.lr=0.01", "model.warmup_steps=9"],
        ["model.layer=[recurrent,attention]", "model.conv=2", "model.mlp=1", "model.head=pointer", "model.lr=0.1"],
        ["model.layer=[gated_deltanet,mamba2,gla]", "model.num_layers=3", "model.norm=rms", "model.lr=0.1"],
    ],
)
def test_a_graph_follows_the_rate_the_average_and_the_windows_length(overrides, on_device, text, tmp_path):
    expected = losses(train(tmp_path / "a", text, *on_device, *overrides, "cuda_graph=false"))
    assert losses(train(tmp_path / "b", text, *on_device, *overrides)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("graph", ["true", "false"])
@pytest.mark.parametrize("backend", ["fused", "cudnn"])
def test_every_backend_trains_one_model_with_or_without_a_graph(backend, graph, on_device, text, tmp_path):
    expected = losses(train(tmp_path / "a", text, *on_device, "backend=unrolled", "cuda_graph=false"))
    found = losses(train(tmp_path / "b", text, *on_device, f"backend={backend}", f"cuda_graph={graph}"))
    assert found == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize("precision", ["bf16-mixed", "16-mixed"])
def test_mixed_precision_follows_float32(precision, gpu, on_device, text, tmp_path):
    expected = losses(train(tmp_path / "a", text, *on_device))
    found = losses(train(tmp_path / "b", text, *on_device, f"trainer.precision={precision}"))
    assert found[30] == pytest.approx(expected[30], rel=0.05)


@pytest.mark.parametrize("persistent", ["0", "1"])
def test_in_tf32_a_graph_changes_nothing_and_resuming_is_exact(persistent, on_device, text, tmp_path, monkeypatch):
    monkeypatch.setenv("WORDLM_PERSISTENT", persistent)
    settings = [*on_device, "tf32=true"]
    whole = train(tmp_path / "a", text, *settings)
    cut = train(tmp_path / "b", text, *settings, "trainer.max_steps=11")
    train(cut, None, f"resume={cut}", "trainer.max_steps=30")
    assert_same_weights(whole, cut)
    eager = train(tmp_path / "c", text, *settings, "cuda_graph=false")
    assert losses(eager) == pytest.approx(losses(whole), rel=1e-4)
