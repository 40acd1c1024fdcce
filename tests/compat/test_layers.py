"""Programs written against 099d64d's backends and kernel bindings."""

import pytest
import torch

from lm import rnn

pytestmark = pytest.mark.filterwarnings("ignore:.* is deprecated")


def operands(kind):
    stock = getattr(torch.nn, kind.upper())(3, 5)
    x, h, c = torch.randn(4, 2, 3, requires_grad=True), torch.randn(2, 5), torch.randn(2, 5) if kind == "lstm" else None
    expected, _ = stock(x, h[None] if c is None else (h[None], c[None]))
    return list(stock.parameters()), x, h, c, expected


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_backends_take_a_released_cell_and_direction(kind):
    from lm.rnn.backends import unrolled
    from lm.rnn.spec import Cell, Direction

    weights, x, h, c, expected = operands(kind)
    for run in rnn.BACKENDS.values():
        output, _, cs = run(Cell(kind), x, [[Direction(*weights, h, c)]], None)
        torch.testing.assert_close(output, expected)
        assert len(cs) == (kind == "lstm")
    from_x, from_h = x[0] @ weights[0].T + weights[2], h @ weights[1].T + weights[3]
    torch.testing.assert_close(unrolled.step(Cell(kind), from_x, from_h, h, c)[0], expected[0])


def test_a_users_backend_reads_the_cells_released_fields(monkeypatch):
    from lm.rnn.base import Recurrent
    from lm.rnn.spec import Cell

    seen = []

    def run(cell, *rest):
        seen.append((cell.kind, cell.gate_activation, cell.cell_activation))
        return rnn.BACKENDS["unrolled"](cell, *rest)

    monkeypatch.setitem(rnn.BACKENDS, "mine", run)
    layer = rnn.GRU(3, 5, backend="mine", cell_activation="relu")
    layer(torch.randn(4, 2, 3))
    assert seen == [("gru", "sigmoid", "relu")]
    assert isinstance(layer, Recurrent) and layer.cell == Cell("gru", cell_activation="relu")


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_the_released_binding_and_operators(kind):
    from lm.rnn.native import recurrence

    weights, x, h, c, expected = operands(kind)
    options = recurrence.Options(0, ["lstm", "gru"].index(kind), 1, 0, 0)
    call = recurrence.Call(x, h, c, *weights, None, None, None, 0.0, 0.0, list(options))
    expected_gradients = torch.autograd.grad(expected.sum(), [x, *weights])

    output = torch.ops.wordlm.rnn_forward(*call)[0]
    torch.testing.assert_close(output, expected)
    torch.testing.assert_close(torch.autograd.grad(output.sum(), [x, *weights]), expected_gradients)

    with torch.no_grad():
        results = recurrence.forward(call)
        assert [result.shape for result in results] == call.result_shapes()
        given = [torch.ones_like(output), torch.zeros(2, 5), torch.zeros(2, 5), *results[3:], [True] * 7]
        for d_x, _, _, *d_weights in (recurrence.backward(call, *given), torch.ops.wordlm.rnn_backward(*given, *call)):
            torch.testing.assert_close((d_x, *d_weights), expected_gradients)
