"""Gated DeltaNet, Mamba-2 and GLA, and the blocks of their papers."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import lm
from lm.bench import peers
from lm.model import parts
from lm.model.blocks import MLP
from lm.training.step.recorded import RecordedPasses
from tests.support import arguments, assert_same_weights, refusal, results, train

LAYERS = ["gated_deltanet", "mamba2", "gla"]
BLOCKS = ["model.embedding_size=12", "model.norm=rms", "model.mlp=1.5", "model.mlp_kind=swiglu"]


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
@pytest.mark.parametrize(("make", "sizes"), [(peers.gated_deltanet, (24, 3)), (peers.mamba2, (24, 4, 10))])
def test_a_layer_gives_the_outputs_of_transformers_own(make, sizes, backend):
    ours, theirs = make(*sizes, backend=backend)
    x = torch.randn(41, 3, 24)
    output, _ = ours(x, ours.initial_state(3))
    torch.testing.assert_close(output, theirs(x.transpose(0, 1)).transpose(0, 1), rtol=0, atol=1e-4)


def test_gla_has_its_papers_equations():
    layer = parts.build_layer("gla", 8, {"heads": 1}, "fused")
    x = torch.randn(5, 1, 8)
    state = torch.zeros(4, 8)
    for step in x[:, 0]:
        q, k, v, r, low_rank = (layer.projections.weight @ step).split([4, 4, 8, 8, 16])
        decay = torch.sigmoid(layer.decay.weight @ low_rank) ** (1 / 16)
        state = decay[:, None] * state + torch.outer(k, v)
        expected = layer.output.weight @ (F.silu(r) * F.rms_norm(q / 2 @ state, [8], eps=1e-6))
    torch.testing.assert_close(layer(x, layer.initial_state(1))[0][-1, 0], expected)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize(("width", "steps", "batch"), [(36, 2, 1), (100, 19, 7)])
def test_the_kernels_match_float64_from_any_state(name, width, steps, batch, threads):
    threads(3)
    fused = parts.build_layer(name, width, {}, "fused")
    plain = parts.build_layer(name, width, {}, "unrolled").double()
    with torch.no_grad():
        for weight in fused.parameters():
            weight += 0.1 * torch.randn_like(weight)
    plain.load_state_dict(fused.state_dict())
    x, upstream = torch.randn(2, steps, batch, width)
    state = [torch.randn_like(part) for part in fused.initial_state(batch)]

    def figures(layer, dtype):
        given = x.to(dtype).requires_grad_()
        output, final = layer(given, [part.to(dtype) for part in state])
        return [output, *final, *torch.autograd.grad(output, [given, *layer.parameters()], upstream.to(dtype))]

    for found, expected in zip(figures(fused, torch.float32), figures(plain, torch.float64), strict=True):
        assert (found - expected).abs().max() <= 1e-4 * expected.abs().max()


def test_the_papers_mlp_is_swiglu_after_an_rms_norm():
    mlp = MLP(lm.compose("model=small", *BLOCKS).model, 18, "fused")
    torch.nn.init.normal_(mlp.down.weight)
    x = torch.randn(3, 2, 12, requires_grad=True)
    normed = F.rms_norm(x, [12], mlp.norm.weight, eps=1e-6)
    expected = (F.silu(normed @ mlp.gate.weight.T) * (normed @ mlp.up.weight.T)) @ mlp.down.weight.T
    found = [[y, *torch.autograd.grad(y.sin().sum(), [x, *mlp.parameters()])] for y in (mlp(x), expected)]
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("context", ["stream", "line"])
def test_a_recorded_and_resumed_run_equals_an_eager_one(name, context, text, tmp_path, monkeypatch):
    recordings = []
    record = RecordedPasses._record
    monkeypatch.setattr(RecordedPasses, "_record", lambda self: (recordings.append(self), record(self)))
    overrides = [*BLOCKS, f"model.layer={name}", f"data.context={context}", "model.epochs=1", "model.dropout=0.1"]
    eager = train(tmp_path / "eager", text, *overrides, "cuda_graph=false")
    run = train(tmp_path / "run", text, *overrides, "trainer.max_steps=5")
    train(run, None, f"resume={run}", "trainer.max_steps=null")
    assert recordings
    assert_same_weights(run, eager)


@pytest.fixture(scope="module")
def hybrid(text, tmp_path_factory):
    overrides = [*BLOCKS, f"model.layer=[{','.join(LAYERS)}]", "model.layer_args.heads=2", "model.epochs=1"]
    return train(tmp_path_factory.mktemp("hybrid") / "run", text, *overrides)


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
def test_stepping_gives_what_scoring_does(backend, hybrid):
    model = lm.load(hybrid, backend)
    log_probabilities, state = model.start()
    total = 0.0
    for word in [*model.ids("the cat sees a dog"), 0]:
        total += float(log_probabilities[0, word])
        log_probabilities, state = model.step([word], state)
    assert total == pytest.approx(lm.load(hybrid).score("the cat sees a dog").logprob, abs=1e-4)


@pytest.mark.slow
def test_the_exports_give_the_models_probabilities(hybrid, tmp_path):
    import onnxruntime

    model = lm.load(hybrid)
    model.export_hf(tmp_path / "hf")  # It checks its own probabilities.
    model.export_onnx(tmp_path / "step.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "step.onnx")
    names = [each.name for each in session.get_inputs()]
    state = [np.zeros((1, each.shape[1]), np.float32) for each in session.get_inputs()[1:]]
    for word in [0, *model.ids("the cat sees a dog")]:
        found, *state = session.run(None, dict(zip(names, [np.array([word]), *state], strict=True)))
    assert np.exp(found[0]) == pytest.approx(
        list(model.next_word_probabilities("the cat sees a dog").values()), abs=1e-5
    )


def test_without_a_block_each_layer_reads_the_one_before(text, tmp_path):
    overrides = ["model=transformer", "model.block=none", "model.layer=gla", "model.embedding_size=8", "model.epochs=1"]
    assert "no residual" in refusal("train", *arguments(tmp_path, text, *overrides))
    overrides += ["model.layer=recurrent", "model.hidden_size=8"]
    run = train(tmp_path / "run", text, *overrides)
    network = copy.deepcopy(lm.load(run).network)
    ids = torch.tensor([[2], [3], [4]])
    x = network.embedding(ids)
    for block in network.blocks:
        x, _ = block.layer(x, block.layer.initial_state(1))
    torch.testing.assert_close(network(ids).raw, x)
    assert results(run)["parameters"] - results(run)["non_embedding_parameters"] == 19 * (8 + 1)
    assert "model.mlp cannot apply" in refusal("train", *arguments(tmp_path / "b", text, *overrides, "model.mlp=1"))
