"""`Recurrent` with every built-in cell and every option, and one-step modules."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from lm import rnn
from lm.bench import selfcheck
from lm.rnn import Recurrent
from lm.rnn.cells import BUILT_IN, peephole
from lm.rnn.definition import DefinedCell
from tests import random_cells

DEFINED = [name for name, cell in BUILT_IN.items() if isinstance(cell, DefinedCell)]
MODULES = ["layer_norm", "mogrifier"]
CPU = torch.device("cpu")


@pytest.mark.parametrize("name", DEFINED)
@settings(max_examples=12)
@given(st.data())
def test_every_option_gives_one_result_on_every_backend(name, data):
    def pick(*choices):
        return data.draw(st.sampled_from(choices))

    cell = BUILT_IN[name]
    options = {"hidden": pick(7, 33), "num_layers": pick(1, 2), "bidirectional": pick(False, True), "scale": 0.5}
    options |= {"dropout": pick(0, 0.4), "weight_drop": pick(0, 0.3), "bias": pick(True, False)}
    options |= {"lengths": pick(None, [2, 4, 1, 3, 3]), "proj_size": 0 if cell.reads_h else pick(0, 5)}
    if cell.torch_mode and (name == "lstm" or not options["proj_size"]):
        torch.testing.assert_close(*(random_cells.results(cell, b, **options) for b in ("cudnn", "unrolled")))
    options |= {"zoneout_h": pick(0, 0.3), "zoneout_c": pick(0, 0.6) if cell.states > 1 else 0}
    random_cells.assert_fused_equals_autograd(cell, **options)


@pytest.mark.parametrize("name", DEFINED)
def test_float32_and_bfloat16_are_as_accurate_as_plain_operations(name):
    def error(backend):
        torch.manual_seed(0)
        layer, x = Recurrent(name, 33, 65, backend=backend), torch.randn(9, 7, 33)
        exact = copy.deepcopy(layer).double()
        exact.backend = "unrolled"
        outputs = [layer(x)[0], exact(x.double())[0]]
        gradients = [
            torch.autograd.grad(o.square().sum(), m.weight_ih_l0) for o, m in zip(outputs, (layer, exact), strict=True)
        ]
        return selfcheck.error([outputs[0], *gradients[0]], [outputs[1], *gradients[1]])

    assert error("fused") < selfcheck.MULTIPLE * error("unrolled") < 1e-4
    with torch.autocast("cpu"):
        assert error("fused") < 1.5 * error("unrolled") < 0.1


@pytest.mark.parametrize("count", [2, 3, 7])
@pytest.mark.parametrize(("batch", "hidden", "proj_size"), [(1, 190, 2), (17, 40, 13), (3, 170, 90)])
def test_projections_and_vectors_are_right_on_any_thread_count(count, batch, hidden, proj_size, threads):
    threads(count)
    options = {"batch": batch, "hidden": hidden, "proj_size": proj_size, "steps": 6, "scale": 0.1}
    for name in ("peephole", "sru"):
        random_cells.assert_fused_equals_autograd(name, lengths=[6 - row % 6 for row in range(batch)], **options)


def by_the_paper(name, x, r, state, v):
    """Each cell's new h and c, written apart from its file."""
    s, tanh = torch.sigmoid, torch.tanh
    h, c = state[0], state[-1]
    a = [x[gate] + r[gate] for gate in range(len(x))]
    if name == "capped":
        c = s(a[1]) * c + torch.min(1 - s(a[1]), s(a[0])) * tanh(a[2])
        return s(a[3]) * tanh(c), c
    if name == "coupled":
        c = torch.lerp(tanh(a[1]), c, s(a[0]))
        return s(a[2]) * tanh(c), c
    if name == "peephole":
        c = s(a[1] + v[1] * c) * c + s(a[0] + v[0] * c) * tanh(a[2])
        return s(a[3] + v[2] * c) * tanh(c), c
    if name == "qrnn":
        c = torch.lerp(tanh(x[0]), c, s(x[1]))
        return s(x[2]) * c, c
    if name == "sru":
        new_c = torch.lerp(x[0], c, s(x[1] + v[0] * c))
        return torch.lerp(x[3], new_c, s(x[2] + v[1] * c)), new_c
    if name == "mingru":
        return (torch.lerp(h, x[1], s(x[0])),)
    assert name == "slstm"  # without the stabiliser
    c = s(a[1]) * state[1] + a[0].exp() * tanh(a[2])
    n = s(a[1]) * state[2] + a[0].exp()
    return s(a[3]) * c / n, c, n, state[3]


@pytest.mark.parametrize("name", ["capped", "coupled", "peephole", "qrnn", "sru", "mingru", "slstm"])
def test_a_cell_has_its_papers_equations(name):
    layer = Recurrent(name, 3, 5).double()
    for weight in layer.parameters():
        nn.init.normal_(weight)
    weights = layer.weights_of("_l0")
    x = torch.randn(6, 2, 3).double()
    state = [torch.zeros(2, 5).double()] * layer.cell.states
    for step, found in zip(x, layer(x)[0], strict=True):
        from_x = step @ weights["weight_ih"].T + weights["bias_ih"]
        from_h = state[0] @ weights["weight_hh"].T + weights["bias_hh"] if layer.cell.recurrent else 0 * from_x
        state = by_the_paper(name, from_x.split(5, 1), from_h.split(5, 1), state, weights["vectors"])
        torch.testing.assert_close(found, state[0])


def test_the_slstm_stays_finite_with_gates_far_past_overflow():
    output, _ = Recurrent("slstm", 3, 50)(1e4 * torch.randn(20, 4, 3))
    assert output.abs().max() <= 1 + 1e-6


def test_the_parameters_and_the_state():
    layer = Recurrent(peephole, 3, 5, proj_size=2)
    shapes = {name: tuple(weight.shape) for name, weight in layer.named_parameters()}
    assert shapes == {
        "weight_ih_l0": (20, 3),
        "weight_hh_l0": (20, 2),
        "bias_ih_l0": (20,),
        "bias_hh_l0": (20,),
        "weight_hr_l0": (2, 5),
        "vectors_l0": (3, 5),
    }
    assert not layer.vectors_l0.any()
    before = layer.bias_ih_l0.clone()
    layer.add_forget_bias(2)
    torch.testing.assert_close(layer.bias_ih_l0 - before, torch.tensor([0.0, 2, 0, 0]).repeat_interleave(5))

    layer = Recurrent("mingru", 3, 5)
    assert list(layer.state_dict()) == ["weight_ih_l0", "bias_ih_l0"]
    _, (h,) = layer(torch.randn(4, 3))
    with pytest.raises(TypeError, match="a tuple of 1, h first, got Tensor"):
        layer(torch.randn(4, 3), h)


@pytest.mark.parametrize("backend", ["fused", "unrolled"])
def test_one_mask_covers_every_state_after_h(backend):
    layer, x = Recurrent("slstm", 3, 5, backend=backend), torch.randn(1, 2, 3)
    state, mask = tuple(torch.rand(4, 1, 2, 5)), torch.rand(1, 1, 2, 5) < 0.5
    h, *others = layer(x, state)[1]
    expected = [h, *(torch.where(mask[0], old, new) for old, new in zip(state[1:], others, strict=True))]
    torch.testing.assert_close(layer(x, state, mask_c=mask)[1], expected)


@pytest.mark.parametrize("backend", rnn.BACKENDS)
def test_proj_size_is_pytorchs(backend):
    torch.manual_seed(0)
    stock = nn.LSTM(3, 5, 2, bidirectional=True, proj_size=2).double()
    torch.manual_seed(0)
    ours = rnn.LSTM(3, 5, 2, bidirectional=True, proj_size=2, backend=backend).double()
    assert list(ours.state_dict()) == list(stock.state_dict())
    x = torch.randn(4, 2, 3).double()
    torch.testing.assert_close(ours(x, ours(x)[1]), stock(x, stock(x)[1]))


@pytest.mark.parametrize(
    ("name", "backend", "options", "words"),
    [
        ("capped", "cudnn", {}, "cannot run this capped.*use backend=fused or backend=unrolled"),
        ("rnn_tanh", "cudnn", {"proj_size": 2}, "only for the LSTM; use backend=fused"),
        ("mogrifier", "fused", {}, "cannot run mogrifier, a one-step module; use backend=unrolled"),
        ("layer_norm", "cudnn", {}, "; use backend=unrolled"),
        ("peephol", "fused", {}, "did you mean peephole"),
        (torch.tanh, "fused", {}, "not a cell; put @define_cell"),
        (nn.GRUCell, "unrolled", {"bias": False}, "its own biases"),
    ],
)
def test_a_backend_that_cannot_run_a_cell_names_one_that_can(name, backend, options, words):
    with pytest.raises(ValueError, match=words):
        Recurrent(name, 3, 5, backend=backend, **options)


@pytest.mark.parametrize("name", ["peephole", *MODULES])
def test_a_layer_can_be_pickled(name):
    layer, x = Recurrent(name, 3, 5, backend="unrolled"), torch.randn(4, 2, 3)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(x), layer(x), rtol=0, atol=0)


def test_a_one_step_module_gets_every_option_that_the_lstm_does():
    options = {"num_layers": 2, "bidirectional": True, "dropout": 0.3, "weight_drop": 0.3}
    options |= {"zoneout_h": 0.2, "zoneout_c": 0.4, "batch_first": True, "dtype": torch.float64}
    ours, modules = rnn.LSTM(3, 5, **options), Recurrent(nn.LSTMCell, 3, 5, backend="unrolled", **options)
    for source, target in zip(ours.parameters(), modules.parameters(), strict=True):
        target.data.copy_(source)
    x, results = torch.randn(3, 4, 3).double(), []
    for layer in (ours, modules):
        torch.manual_seed(1)
        output, state = layer(x, lengths=[2, 4, 1])
        results.append([output, *state, *torch.autograd.grad(output.square().sum(), layer.parameters())])
    torch.testing.assert_close(*results)


def test_the_mogrifier_gates_x_and_then_h_and_is_an_lstm_without_its_maps():
    module, stock = BUILT_IN["mogrifier"](3, 5, rounds=2), nn.LSTMCell(3, 5)
    weights = {"weight_ih": module.weight_ih, "weight_hh": module.weight_hh, "bias_ih": module.bias}
    stock.load_state_dict(weights | {"bias_hh": torch.zeros(20)})
    x, (h, c) = torch.randn(2, 3), torch.randn(2, 2, 5)
    gated_x = 2 * torch.sigmoid(module.rounds[0](h)) * x
    gated_h = 2 * torch.sigmoid(module.rounds[1](gated_x)) * h
    torch.testing.assert_close(module(x, (h, c)), stock(gated_x, (gated_h, c)))


def test_layer_norm_ignores_the_scale_of_its_input():
    layer, x = Recurrent("layer_norm", 3, 20, backend="unrolled"), 100 * torch.randn(4, 2, 3)
    torch.testing.assert_close(layer(7 * x), layer(x), atol=1e-4, rtol=1e-4)


def test_a_module_that_returns_the_wrong_states_is_named_with_its_line():
    class Forgetful(nn.LSTMCell):
        def forward(self, x, state):
            return super().forward(x, state)[0]

    line = Forgetful.forward.__code__.co_firstlineno
    with pytest.raises(rnn.CellError, match=f"test_cells.py, line {line}: Forgetful must return 2 new states"):
        Recurrent(Forgetful, 3, 5, backend="unrolled")(torch.randn(4, 2, 3))
