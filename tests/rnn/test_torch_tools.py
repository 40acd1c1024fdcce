"""Fused layers under PyTorch's tracers, transforms and exporters."""

import io

import onnxruntime
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from lm import rnn
from lm.model import Architecture, Dropout, LanguageModel

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning", "ignore:.*(LeafSpec|quantize_per_tensor)"
)


def layer_and_twin(cell="peephole", **options):
    """A fused layer, and an unrolled one with its weights."""
    layers = []
    for backend in ("fused", "unrolled"):
        torch.manual_seed(0)
        layers.append(rnn.Recurrent(cell, 3, 5, 2, backend=backend, **options))
    return layers


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"pre_dispatch": True}, {"tracing_mode": "fake", "_allow_non_fake_inputs": True}]
)
def test_make_fx_captures_the_layer_its_lengths_and_its_masks(grad, options):
    layer, _ = layer_and_twin(dropout=0.5, weight_drop=0.3, zoneout_h=0.2)
    with torch.set_grad_enabled(grad):
        graph = make_fx(lambda x, n: layer(x, lengths=n), **options)(torch.randn(4, 2, 3), torch.tensor([1, 2]))
        x, lengths, results = torch.randn(4, 2, 3), torch.tensor([4, 3]), []
        for function in (graph, lambda x, n: layer(x, lengths=n)):
            torch.manual_seed(1)
            results.append(function(x, lengths))
    torch.testing.assert_close(*results)


def test_make_fx_captures_a_whole_models_loss_and_gradients():
    architecture = Architecture(hidden_size=200, embedding_size=180, num_layers=1, projection=True)
    model = LanguageModel(architecture, 300, dropout=Dropout(dropout=0.3))

    def gradients(ids):
        loss, _ = model.loss(model(ids[:-1]), ids[1:], 1.0)
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    graph = make_fx(gradients, _error_on_data_dependent_ops=False)(torch.randint(300, (11, 20)))
    ids, results = torch.randint(300, (11, 20)), []
    for function in (graph, gradients):
        torch.manual_seed(1)
        results.append(function(ids))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_jit_trace_and_torch_export_serve_other_lengths():
    layer = layer_and_twin()[0].eval()
    example, x = torch.randn(4, 2, 3), torch.randn(7, 2, 3)
    torch.testing.assert_close(torch.jit.trace(layer, example)(x), layer(x))
    exported = torch.export.export(layer, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    torch.testing.assert_close(exported.module()(x), layer(x))


@pytest.mark.parametrize("dynamo", [True, False])
def test_onnx_export(dynamo, tmp_path):
    layer = layer_and_twin()[0].eval()
    torch.onnx.export(layer, (torch.randn(2, 2, 3),), tmp_path / "layer.onnx", input_names=["x"], dynamo=dynamo)
    x = torch.randn(2, 2, 3)
    output, *_ = onnxruntime.InferenceSession(tmp_path / "layer.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(output), layer(x)[0])


def forward_mode(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.grad(lambda x: f(x).square().sum())(x),
        lambda f, x: torch.func.vmap(f, randomness="same")(torch.stack([x, 2 * x])),
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).square().sum(), x, vectorize=True),
        forward_mode,
    ],
    ids=["grad", "vmap", "jacrev", "jacobian", "hessian", "forward_mode"],
)
def test_transforms_give_what_they_do_on_plain_operations(transform):
    x, results = torch.randn(3, 2, 3), []
    for layer in layer_and_twin(dropout=0.4, proj_size=2):
        torch.manual_seed(1)
        results.append(transform(lambda x, layer=layer: layer(x, lengths=[2, 3])[0], x))
    assert results[0].abs().max() > 0
    torch.testing.assert_close(*results)


def test_second_derivatives_are_pytorchs_even_through_a_carried_state():
    ours = rnn.LSTM(3, 5, proj_size=2).double()
    x, results = torch.randn(3, 2, 3).double(), []
    for layer in (ours, ours.to_torch()):
        output, _ = layer(x, layer(x)[1])
        gradients = torch.autograd.grad(output.square().sum(), layer.parameters(), create_graph=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        results.append([*gradients, *torch.autograd.grad(penalty, layer.parameters())])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("backend", rnn.BACKENDS)
def test_the_meta_device_gives_shapes(backend):
    layer = rnn.LSTM(3, 5, 2, dropout=0.5, proj_size=2, backend=backend, device="meta")
    output, (_, c) = layer(torch.empty(4, 6, 3, device="meta"))
    output.sum().backward()
    assert (output.shape, c.shape, layer.weight_hr_l1.grad.shape) == ((4, 6, 2), (2, 6, 5), (2, 5))


@pytest.mark.parametrize(
    "build",
    [
        lambda: rnn.LSTM(3, 8, 2, batch_first=True, bidirectional=True, recurrent_bias=False),
        lambda: rnn.GRU(3, 8),
        lambda: rnn.LSTMCell(3, 8),
    ],
)
def test_to_torch_serves_script_quantising_and_safe_loading(build):
    ours = build().eval()
    stock, x = ours.to_torch(), torch.randn(4, 3)
    torch.testing.assert_close(torch.jit.script(nn.Sequential(stock))(x), ours(x))
    quantised = torch.ao.quantization.quantize_dynamic(nn.Sequential(stock))
    assert "quantized" in type(quantised[0]).__module__
    file = io.BytesIO()
    torch.save(stock, file)
    with torch.serialization.safe_globals([type(stock)]):
        torch.testing.assert_close(torch.load(io.BytesIO(file.getvalue()))(x), ours(x))


def test_to_torch_refuses_what_pytorch_would_compute_otherwise():
    for layer in (rnn.LSTM(3, 5, zoneout_h=0.1), rnn.GRU(3, 5, cell_activation="relu"), rnn.Recurrent("capped", 3, 5)):
        with pytest.raises(ValueError, match="PyTorch has only"):
            layer.to_torch()
