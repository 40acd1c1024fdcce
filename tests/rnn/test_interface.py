"""The layers and the cell as drop-in replacements, and what they refuse."""

import sys

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from lm import rnn
from lm.rnn.masks import Masks
from tests.support import finish, start


@pytest.mark.parametrize("backend", rnn.BACKENDS)
@pytest.mark.parametrize("cell", ["LSTM", "GRU"])
@pytest.mark.parametrize("bias", [True, False])
def test_pytorchs_arguments_initial_weights_and_inputs(backend, cell, bias):
    arguments = (3, 5, 2, bias, True, 0.5, True)
    torch.manual_seed(0)
    stock = getattr(nn, cell)(*arguments).eval()
    torch.manual_seed(0)
    ours = getattr(rnn, cell)(*arguments, backend=backend).eval()
    assert list(ours.state_dict()) == list(stock.state_dict())
    x = torch.randn(3, 4, 3)
    torch.testing.assert_close(ours(x), stock(x))
    state = stock(x[0])[1]
    torch.testing.assert_close(ours(x[1], state), stock(x[1], state))
    for lengths, ordered in (([2, 4, 3], False), ([4, 2, 1], True)):
        packed, state = pack_padded_sequence(x, lengths, True, ordered), stock(x)[1]
        torch.testing.assert_close(ours(packed, state), stock(packed, state))


@pytest.mark.parametrize("backend", rnn.BACKENDS)
def test_the_cell_equals_pytorchs(backend):
    stock, ours = nn.LSTMCell(3, 5), rnn.LSTMCell(3, 5, backend=backend)
    ours.load_state_dict(stock.state_dict())
    for x in (torch.randn(2, 3), torch.randn(3)):
        torch.testing.assert_close(ours(x, ours(x)), stock(x, stock(x)))


@pytest.mark.parametrize(("options", "biases"), [({"bias": False}, 0), ({"recurrent_bias": False}, 1), ({}, 2)])
def test_stacked_cells_equal_a_stacked_layer(options, biases):
    options = options | {
        "zoneout_h": 0.2,
        "zoneout_c": 0.5,
        "cell_activation": "relu",
        "gate_activation": "hard_sigmoid",
    }
    layer, cells = (
        rnn.LSTM(5, 5, 2, backend="unrolled", **options).eval(),
        [rnn.LSTMCell(5, 5, **options).eval() for _ in "ab"],
    )
    for index, cell in enumerate(cells):
        assert len(cell.state_dict()) == 2 + biases
        cell.load_state_dict({name: layer.state_dict()[f"{name}_l{index}"] for name in cell.state_dict()})
    x, first, second = torch.randn(4, 2, 5, requires_grad=True), None, None
    for step in x:
        first = cells[0](step, first)
        second = cells[1](first[0], second)
    expected = layer(x)[0][-1]
    torch.testing.assert_close(second[0], expected)
    torch.testing.assert_close(torch.autograd.grad(second[0].sum(), x), torch.autograd.grad(expected.sum(), x))


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: rnn.GRU(3, 5, proj_size=2), "proj_size is for cells that see h only through the recurrent matrix"),
        (lambda: rnn.LSTM(3, 5, proj_size=5), "proj_size has to be smaller than hidden_size, 5"),
        (lambda: rnn.LSTM(3, 5, proj_size=-1), "proj_size: expected a positive integer, got -1"),
        (lambda: rnn.LSTM(3, 5, peepholes=True), "LSTM does not support the argument peepholes"),
        (lambda: rnn.GRU(3, 5, zoneout_c=0.5), "does not support zoneout_c; use zoneout_h"),
        (lambda: rnn.LSTM(3, 5, backend="fast"), "fused, cudnn, unrolled"),
        (lambda: rnn.LSTM(3, 5, backend="cudnn", zoneout_h=0.1), "no zoneout.*backend=fused"),
        (lambda: rnn.LSTM(3, 5, backend="cudnn", cell_activation="relu"), "cell_activation.*backend=fused"),
        (lambda: rnn.LSTM(3, 5, dropout=1.5), r"^dropout: expected a number from 0 to 1, got 1\.5"),
        (lambda: rnn.LSTMCell(3, 0), "hidden_size: expected a positive integer, got 0"),
    ],
)
def test_unsupported_arguments_are_refused_by_name(build, words):
    with pytest.raises((ValueError, TypeError), match=words):
        build()


X, H = torch.zeros(4, 2, 3), torch.zeros(1, 2, 5)


@pytest.mark.parametrize("backend", rnn.BACKENDS)
@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"input": X[..., :2]}, r"\(4, 2, 3\), got \(4, 2, 2\)"),
        ({"input": X[None]}, r"2 or 3 dimensions, got shape \(1, 4, 2, 3\)"),
        ({"input": X[:0]}, "at least 1 step, got 0"),
        ({"input": X.double()}, "float32, got torch.float64"),
        ({"input": X.to("meta")}, "cpu, got meta"),
        ({"hx": H}, r"a pair \(h, c\), got Tensor"),
        ({"hx": (H, H[:, :1])}, r"c: expected shape \(1, 2, 5\), got \(1, 1, 5\)"),
        ({"lengths": [4, 5]}, "from 1 to 4, got 5"),
        ({"lengths": [0, 1]}, "from 1 to 4, got 0"),
        ({"lengths": [1]}, r"\(2,\), got \(1,\)"),
        ({"lengths": [1.0, 2.0]}, "int64, got torch.float32"),
        ({"mask_h": H}, r"\(1, 4, 2, 5\), got \(1, 2, 5\)"),
    ],
)
def test_wrong_inputs_name_expected_and_actual(backend, arguments, words):
    with pytest.raises(ValueError, match=words) as raised:
        rnn.LSTM(3, 5, backend=backend)(**{"input": X} | arguments)
    assert isinstance(raised.value, RuntimeError), "as in PyTorch"


@pytest.mark.parametrize("fused", [False, True])
def test_masks_have_their_rate_and_parts_make_up_the_whole(fused, threads):
    def dropped(masks, batch, locked=False, fused=fused):
        torch.manual_seed(0)
        return masks.dropout(torch.ones(35, batch, 651), 0.75, locked, fused)

    threads(3)
    whole, locked = dropped(Masks(), 4), dropped(Masks(), 4, locked=True)
    assert whole.mean() == pytest.approx(1, abs=0.02) and whole.unique().tolist() == [0, 4]
    assert torch.equal(whole, torch.cat([dropped(Masks(part, 2), 2) for part in (0, 1)], 1))
    assert torch.equal(whole, dropped(Masks(), 4, fused=False)) and (locked == whole[0]).all()


def test_mask_elements_are_uncorrelated():
    torch.manual_seed(0)
    first, second = (Masks().chosen((1, 1, 400_000), 0.5, X).flatten() * 2 - 1 for _ in range(2))
    products = [first * second, *(first * first.roll(lag) for lag in (1, 2, 3, 16, 256, 650, 13_000, 65_536))]
    assert max(abs(product.mean()) for product in products) < 4 / 400_000**0.5


def test_the_package_imports_only_torch():
    code = "import sys, torch; old = set(sys.modules); import lm.rnn; print(*set(sys.modules) - old)"
    modules = finish(start("-c", code))[0].split()
    packages = {module.split(".")[0] for module in modules} - sys.stdlib_module_names
    assert packages <= {"lm", "filelock", "torch"}
