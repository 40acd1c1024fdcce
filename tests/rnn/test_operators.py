"""The fused operators under opcheck and torch.compile."""

import re

import pytest
import torch

from lm import rnn
from lm.kernels.scan import DIFFERENTIABLE, Call
from lm.rnn.cells import BUILT_IN


def operands(name, extras):
    cell = BUILT_IN[name]
    projected = extras and cell.recurrent and not cell.reads_h
    width, outputs = cell.gates * 5, 4 if projected else 5

    def tensor(*shape, given=True):
        return torch.rand(shape, requires_grad=True) if given else None

    return Call(
        x=tensor(4, 2, 3),
        h=tensor(2, outputs),
        c=tensor(2, (cell.states - 1) * 5, given=cell.states > 1),
        weight_ih=tensor(width, 3),
        weight_hh=tensor(width, outputs, given=cell.recurrent),
        weight_hr=tensor(outputs, 5, given=projected),
        bias_ih=tensor(width, given=extras),
        bias_hh=tensor(width, given=extras and cell.recurrent),
        vectors=tensor(cell.vectors, 5, given=cell.vectors),
        lengths=torch.tensor([2, 4]) if extras else None,
        keep_h=torch.rand(4, 2, outputs).round() if extras else None,
        keep_c=None,
        rate_h=0.0,
        rate_c=0.0,
        precision=0,
        reverse=extras,
    )


@pytest.mark.parametrize(("name", "extras"), [("lstm", False), ("gru", True), ("peephole", True), ("sru", True)])
def test_opcheck(name, extras):
    cell, call = BUILT_IN[name].json, operands(name, extras)
    assert set(torch.library.opcheck(torch.ops.wordlm.scan_forward.default, (cell, *call)).values()) == {"SUCCESS"}
    call = [a.detach() if isinstance(a, torch.Tensor) else a for a in call]
    saved = torch.ops.wordlm.scan_forward(cell, *call)
    backward = (cell, [*map(torch.randn_like, saved[:3]), *saved[3:]], [True] * DIFFERENTIABLE, *call)
    assert set(torch.library.opcheck(torch.ops.wordlm.scan_backward.default, backward).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("cell", "backend", "mixed", "proj_size"),
    [
        ("lstm", "fused", False, 0),
        ("slstm", "fused", True, 2),
        ("sru", "fused", False, 2),
        ("peephole", "unrolled", False, 2),
        ("mogrifier", "unrolled", False, 0),
    ],
)
def test_it_compiles_as_one_graph(cell, backend, mixed, proj_size):
    torch.compiler.reset()
    layer = rnn.Recurrent(cell, 3, 5, bidirectional=True, zoneout_h=0.2, proj_size=proj_size, backend=backend).eval()
    x, lengths, results = torch.randn(3, 2, 3, requires_grad=True), torch.tensor([2, 3]), []
    for function in (layer, torch.compile(layer, fullgraph=True, backend="aot_eager")):
        with torch.autocast("cpu", enabled=mixed):
            output, (_, c, *_) = function(x, lengths=lengths)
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
        ("c", None, "c: expected a tensor for this cell"),
        ("weight_hh", None, "weight_hh: expected a tensor for this cell"),
        ("vectors", torch.zeros(1, 5), "vectors: expected None for this cell"),
        ("precision", 9, "precision: expected a value below 4, got 9"),
    ],
)
def test_the_operator_checks_what_the_kernel_would_read(name, wrong, message):
    call = operands("lstm", False)._replace(**{name: wrong})
    with pytest.raises(ValueError, match=f"^{re.escape(message)}$"):
        torch.ops.wordlm.scan_forward(BUILT_IN["lstm"].json, *call)
