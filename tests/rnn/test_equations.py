"""From a Python function to generated code: the operations, their gradients, the errors, and the saved form."""

import copy
import itertools
import math
import pickle
import re

import pytest
import torch
import torch.nn.functional as F

from lm.rnn import CellError, Recurrent, define_cell
from lm.rnn.cells import lstm, peephole
from lm.rnn.equations import storage
from lm.rnn.equations.operations import OPERATIONS
from tests import random_cells

SEEDS = range(6)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_cell_has_autograds_outputs_and_gradients(seed):
    random_cells.check_random_cell(seed)


def test_the_random_cells_cover_every_operation_and_every_size():
    cells = [random_cells.random_cell(seed) for seed in SEEDS]
    assert all({step.operation for step in cell.equations.steps} == set(OPERATIONS) for cell in cells)
    assert [max(getattr(cell, size) for cell in cells) for size in ("gates", "states", "vectors")] == [6, 4, 4]
    assert len({(cell.recurrent, cell.reads_h) for cell in cells}) == 4


@pytest.mark.parametrize("seed", SEEDS)
def test_saved_equations_compute_what_the_function_does(seed):
    cell = random_cells.random_cell(seed)
    loaded = pickle.loads(pickle.dumps(cell))
    assert loaded.function is not cell.function and loaded == cell
    for options in ({}, {"on_grid": True, "steps": 1}):
        found, expected = (random_cells.results(each, "unrolled", **options) for each in (loaded, cell))
        torch.testing.assert_close(found, expected, rtol=1e-12, atol=1e-12)


def elementwise(function, count, backend, dtype, points):
    """The function's results, and the gradients of each, at `points` [n, 3]."""
    cell = define_cell(gates=1, states=4, recurrent=False)(lambda x, r, state, v: padded(function(*state[1:]), x))
    layer = Recurrent(cell, 1, len(points), backend=backend, dtype=dtype)
    inputs = [column.to(dtype).view(1, 1, -1).requires_grad_() for column in points.T]
    _, final = layer(torch.zeros(1, 1, 1, dtype=dtype), (torch.zeros_like(inputs[0]), *inputs))
    upstream = [torch.full_like(inputs[0], 2.0**number) for number in range(count)]
    return [*final[:count], *torch.autograd.grad(final[:count], inputs, upstream, materialize_grads=True)]


def padded(results, x):
    return (*results, *x * (4 - len(results)))


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (torch.clamp(a, b, c), a.clamp(min=b), a.clamp(max=c), a.clamp(0, 1)),
        lambda a, b, c: (torch.minimum(a, b), torch.maximum(a, c), b.abs() + c.relu(), a.clamp(min=0) + b.clamp(max=0)),
    ],
)
def test_every_kind_of_tie_shares_its_gradient_as_in_autograd(function):
    points = torch.tensor(list(itertools.product([-1, 0, 1, 2], repeat=3)))
    found, expected = (elementwise(function, 4, backend, torch.float64, points) for backend in ("fused", "unrolled"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b, c: (a.exp(), b.log(), c.sqrt()),
        lambda a, b, c: (torch.nn.Softplus()(a), F.logsigmoid(b), F.silu(c)),
    ],
)
def test_float32_functions_are_accurate_from_zero_to_overflow(function):
    sizes = torch.cat([torch.logspace(-30, 30, 301), torch.linspace(0.5, 100, 400), torch.tensor([0, 1, 88.5])])
    points = torch.cat([sizes, -sizes, torch.tensor([math.nan])])[:, None].expand(-1, 3)
    found = elementwise(function, 3, "fused", torch.float32, points)
    expected = [value.float() for value in elementwise(function, 3, "unrolled", torch.float64, points)]
    torch.testing.assert_close(found[:3], expected[:3], rtol=1e-6, atol=1e-35, equal_nan=True)
    torch.testing.assert_close([d[..., :-1] for d in found[3:]], [d[..., :-1] for d in expected[3:]], equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_choice_between_two_numbers_has_the_layers_type(dtype):
    cell = define_cell(gates=1)(lambda x, r, state, v: torch.where(x[0] + r[0] > 0, 0.1, 0.7))
    output, _ = Recurrent(cell, 3, 5, backend="unrolled", dtype=dtype)(torch.randn(4, 2, 3, dtype=dtype))
    assert torch.equal(output.unique(), torch.tensor([0.1, 0.7], dtype=dtype))


def test_what_a_cell_makes_of_padding_reaches_no_gradient():
    cell = define_cell(gates=1, vectors=1)(lambda x, r, state, v: torch.tanh(r[0] + v[0] + torch.log(x[0] * x[0])))
    gradients = []
    for backend in ("fused", "unrolled"):
        torch.manual_seed(0)
        layer = Recurrent(cell, 3, 5, bias=False, proj_size=2, backend=backend).double()
        output, _ = layer(torch.randn(4, 2, 3).double(), lengths=[4, 1])
        gradients.append(torch.autograd.grad(output.sum(), layer.parameters()))
    torch.testing.assert_close(*gradients)


def test_the_source_reads_as_the_equations_and_an_lstm_saves_only_its_gates():
    assert "const V new_state1 = sigmoid0 * state[1] + sigmoid1 * tanh0;" in lstm.source()
    assert re.findall(r"saved\[\d\] = (\w+);", lstm.source()) == ["sigmoid0", "sigmoid1", "tanh0", "sigmoid2"]


OUTSIDE = torch.ones(3)


def in_place(x, r, state, v):
    h, c = state
    c += x[0]  # at fault
    return h, c


def branching(x, r, state, v):
    if x[0] > 0:  # at fault
        return state
    return x


def without_gradient(x, r, state, v):
    with torch.no_grad():
        gate = torch.sigmoid(x[0])  # at fault
    return gate, x[1]


def helper(a):
    return torch.sin(a)  # at fault


def too_few(x, r, state, v):
    h = x[0] + r[0]
    return (h,)  # at fault


def endless(x, r, state, v):
    while True:
        x = (x[0] + 1,)  # at fault


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (in_place, "in place; write a = a"),
        (branching, "branches on a tensor; use torch.where"),
        (lambda x, r, state, v: (helper(x[0]), x[1]), "sin is not supported; a cell may use"),
        (without_gradient, "stopping a gradient is not supported"),
        (lambda x, r, state, v: (x[0] + torch.randn(()), x[1]), "must not draw random numbers"),
        (lambda x, r, state, v: (-x[0] if torch.is_tensor(x[0]) else x[0], x[1]), "other results on tensors"),
        (lambda x, r, state, v: (torch.max(x[0], 0.5), x[1]), "use clamp"),
        (lambda x, r, state, v: (torch.nn.Softplus(2)(x[0]), x[1]), "with beta="),
        (too_few, "states=2 but returns 1"),
        (endless, "over 500 operations"),
        (lambda x, r, state, v: None, "returns NoneType"),
        (lambda x, r, state, v: (x[0], 0.0), "not a tensor of numbers"),
        (lambda x, r, state, v: (x[0], x[0] > 0), "not a tensor of numbers"),
        (lambda x, r, state, v: (x[0] ** 2, x[1]), r"use a \* a"),
        (lambda x, r, state, v: (x[0].mean(), x[1]), ".mean is not supported"),
        (lambda x, r, state, v: (F.layer_norm(x[0], (3,)), x[1]), "layer_norm is not supported"),
        (lambda x, r, state, v: (torch.cat(x), x[1]), "cat is not supported"),
        (lambda x, r, state, v: (x[0].max(1), x[1]), "max with these arguments"),
        (lambda x, r, state, v: (max(x[0], x[1]), x[1]), "branches on a tensor"),
        (lambda x, r, state, v: (math.exp(x[0]), x[1]), "into a number"),
        (lambda x, r, state, v: (x[0][:, 0], x[1]), "cannot be indexed"),
        (lambda x, r, state, v: (x[0] * OUTSIDE, x[1]), "vectors= for what is learned"),
        (lambda x, r, state, v: (OUTSIDE * x[0], x[1]), "vectors= for what is learned"),
        (lambda x, r, state, v: (1 - (x[0] > 0), x[1]), "a comparison cannot be given to sub"),
        (lambda x, r, state, v: (torch.where(x[0], x[0], x[1]), x[1]), "takes a comparison first"),
        (lambda x, r, state, v: (F.softplus(x[0], beta=2), x[1]), "with beta="),
        (lambda x, r, state, v: (F.relu(x[0], inplace=True), x[1]), "with inplace="),
        (lambda x, r, state, v: (x[0] * v[0], x[1]), "IndexError.*0 in v"),
        (lambda x, state: state, "takes the four arguments"),
    ],
)
def test_an_error_names_the_line_at_fault(function, words):
    with pytest.raises(CellError, match=words) as raised:
        define_cell(gates=2, states=2)(function)
    path, line = re.match(r"(.*), line (\d+): [^\n]*$", str(raised.value)).groups()
    assert path == __file__
    with open(path) as file:
        text = file.readlines()[int(line) - 1]
    assert "# at fault" in text or (int(line) == function.__code__.co_firstlineno and "helper" not in text)


@pytest.mark.parametrize(
    "sizes", [{"gates": 7}, {"gates": 0}, {"states": 5}, {"vectors": 5}, {"forget_gate": 4}, {"recurrent": "no"}]
)
def test_sizes_past_the_limits_are_refused(sizes):
    with pytest.raises(CellError, match=f"{next(iter(sizes))}: expected"):
        define_cell(**{"gates": 4} | sizes)


@pytest.mark.parametrize(
    "change",
    [
        {"operations": ["system x0"]},
        {"operations": ["add x0 abort()"]},
        {"operations": ["add x0 1.0;"]},
        {"operations": ["add x0 nan"]},
        {"operations": ["add x0"]},
        {"operations": ["add x0 t0"]},
        {"operations": ["add x9 r0"]},
        {"operations": ["add 1.0 2.0"]},
        {"operations": ["where x0 x0 x0"]},
        {"operations": ["gt x0 x1"]},
        {"operations": ["clamp x0 x1 1.0"]},
        {"operations": [["add", "x0", "r0"]]},
        {"operations": ["neg x0"] * 501},
        {"results": ["t0"]},
        {"results": ["t0", "1.0"]},
        {"gates": "4"},
        {"gates": 400},
        {"source": "int x;"},
    ],
)
def test_loading_takes_nothing_but_the_fixed_list(change):
    data = storage.to_data(peephole.equations) | {"operations": ["neg x0"], "results": ["t0", "x1"]}
    assert len(storage.from_data(copy.deepcopy(data)).steps) == 1
    with pytest.raises(ValueError, match=r"expected|not valid|do not name"):
        storage.from_data(data | change)
