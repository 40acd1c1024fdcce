"""The fused operators under opcheck and torch.compile."""

import re

import pytest
import torch

from lm import rnn
from lm.kernels.scan import Call


def operands(gates, extras):
    x, h, c = torch.randn(4, 2, 3), torch.randn(2, 5), torch.randn(2, 5) if gates == 4 else None
    weights = [
        torch.randn(gates * 5, 3),
        torch.randn(gates * 5, 5),
        *(torch.randn(gates * 5) if extras else None for _ in "ab"),
    ]
    tensors = [t if t is None else t.requires_grad_() for t in (x, h, c, *weights)]
    lengths, keep = (torch.tensor([2, 4]), torch.rand(4, 2, 5).round()) if extras else (None, None)
    return [*tensors, lengths, keep, None, 0.0, 0.0, [0, 4 - gates, 1, 0, int(extras)]]


@pytest.mark.parametrize("gates", [4, 3])
@pytest.mark.parametrize("extras", [False, True])
def test_opcheck(gates, extras):
    arguments = operands(gates, extras)
    assert set(torch.library.opcheck(torch.ops.wordlm.rnn_forward.default, arguments).values()) == {"SUCCESS"}
    arguments = [a.detach() if isinstance(a, torch.Tensor) else a for a in arguments]
    saved = torch.ops.wordlm.rnn_forward(*arguments)
    backward = [*map(torch.randn_like, saved[:3]), *saved[3:], [True] * 7, *arguments]
    assert set(torch.library.opcheck(torch.ops.wordlm.rnn_backward.default, backward).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("backend", "mixed"), [("fused", False), ("fused", True), ("unrolled", False)])
def test_it_compiles_as_one_graph(backend, mixed):
    layer = rnn.LSTM(3, 5, 2, bidirectional=True, zoneout_h=0.2, backend=backend).eval()
    x, lengths, results = torch.randn(4, 2, 3, requires_grad=True), torch.tensor([2, 3]), []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", enabled=mixed):
            output, (_, c) = function(x, lengths=lengths)
        results.append([output, *torch.autograd.grad(output.sum() + c.sum(), [x, *layer.parameters()])])
    torch.testing.assert_close(*results)


def test_it_compiles_while_drawing_masks():
    layer = rnn.GRU(3, 50, 2, dropout=0.5, zoneout_h=0.5, weight_drop=0.5)
    output, _ = torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(4, 8, 3))
    assert 0.4 < (output[0] == 0).float().mean() < 0.6  # the initial state, kept


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        ("h", torch.zeros(3, 5), "h: expected shape (2, 5), got (3, 5)"),
        ("weight_ih", torch.zeros(20, 4), "weight_ih: expected shape (20, 3), got (20, 4)"),
        ("c", None, "expected c for an LSTM and none for a GRU"),
        ("options", [0, 9, 0, 0, 0], "options: expected values below (4, 2, 4, 4, 2), got (0, 9, 0, 0, 0)"),
    ],
)
def test_the_operator_checks_what_the_kernel_would_read(name, wrong, message):
    arguments = Call(*operands(4, True))._replace(**{name: wrong})
    with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
        torch.ops.wordlm.rnn_forward(*arguments)


def test_second_derivatives_are_refused():
    x = torch.randn(2, 1, 3, requires_grad=True)
    (gradient,) = torch.autograd.grad(rnn.LSTM(3, 5)(x)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="backend=unrolled"):
        gradient.sum().backward()
