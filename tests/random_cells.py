"""Seeded cells that draw on the whole list of operations, and a comparison of the backends on them."""

import random

import torch
import torch.nn.functional as F

from lm.rnn import Recurrent, define_cell

# Each keeps its result finite, whatever it is given. Between them they use every operation, as function and as method.
FORMS = [
    lambda a, b, c: a + b - 0.25,
    lambda a, b, c: 0.5 * a * b.tanh(),
    lambda a, b, c: a / (1 + b * b),
    lambda a, b, c: 2 / (1.5 + torch.sigmoid(-a)),
    lambda a, b, c: torch.relu(a) - b.abs(),
    lambda a, b, c: torch.exp(a.clamp(max=2)),
    lambda a, b, c: torch.log(abs(a) + 0.5),
    lambda a, b, c: (a * a + 1).sqrt(),
    lambda a, b, c: F.softplus(a),
    lambda a, b, c: F.logsigmoid(a),
    lambda a, b, c: F.silu(a),
    lambda a, b, c: torch.minimum(a, b),
    lambda a, b, c: a.maximum(b),
    lambda a, b, c: torch.maximum(a, torch.tensor(0.5)),
    lambda a, b, c: torch.clamp(a, -1, 0.5),
    lambda a, b, c: a.clamp(min=0),
    lambda a, b, c: a.clamp(min=b),
    lambda a, b, c: torch.clamp(a, max=b),
    lambda a, b, c: torch.clamp(a, b, c),
    lambda a, b, c: torch.where(a < b, c, 1.0),
    lambda a, b, c: torch.where(a <= b, -1, c),
    lambda a, b, c: c.where(a > 0, b),
    lambda a, b, c: (a >= b) * c,
    lambda a, b, c: torch.where(a == b, c, a),
    lambda a, b, c: c + (a != b),
]


def random_cell(seed):
    """Every form, in a random order, on random earlier values. All of them reach a state."""
    gates, states, vectors = 6 - seed % 6, 4 - seed % 4, 4 - seed % 5
    recurrent, reads_h = seed % 3 != 1, seed % 2 == 1

    @define_cell(gates, states, vectors, recurrent)
    def cell(x, r, state, v):
        choices = random.Random(seed)
        values = [*x, *r, *state[0 if reads_h else 1 :], *v]
        sums = [x[0]] * states
        for number, form in enumerate(choices.sample(FORMS, len(FORMS))):
            values.append(form(*choices.choices(values, k=3)))
            sums[number % states] = sums[number % states] + torch.tanh(values[-1] / 4)
        return [total / 8 for total in sums]

    return cell


def results(cell, backend, device="cpu", scale=1.0, on_grid=False, steps=4, batch=5, hidden=11, **options):
    """Outputs, states and all gradients in float64. `on_grid` keeps to halves, whose exact sums make many ties."""

    def draw(*shape):
        values = scale * torch.randn(shape, dtype=torch.float64)
        return ((2 * values).round() / 2 if on_grid else values).to(device)

    torch.manual_seed(0)
    lengths = options.pop("lengths", None)
    layer = Recurrent(cell, 3, hidden, backend=backend, **options).double().to(device)
    with torch.no_grad():
        for weight in layer.parameters():
            is_kept = torch.rand(weight.shape) < min(0.4, 4 / weight.shape[-1])  # dense ones would be chaotic
            weight.copy_(draw(*weight.shape) / scale * is_kept.to(device))
    count = layer.num_layers * (1 + layer.bidirectional)
    x = draw(steps, batch, 3).requires_grad_()
    state = [draw(count, batch, width).requires_grad_() for width in layer.state_widths]
    output, final = layer(x, state, lengths)
    outputs = [output, *final]
    upstream = [torch.randn(value.shape, dtype=torch.float64).to(device) for value in outputs]
    return [*outputs, *torch.autograd.grad(outputs, [x, *state, *layer.parameters()], upstream, materialize_grads=True)]


def assert_fused_equals_autograd(cell, **options):
    expected = results(cell, "unrolled", **options)
    torch.testing.assert_close(results(cell, "fused", **options), expected, rtol=1e-9, atol=1e-10)


def check_random_cell(seed, **options):
    cell = random_cell(seed)
    assert_fused_equals_autograd(cell, **options)
    assert_fused_equals_autograd(cell, scale=300, steps=1, **options)  # saturated
    assert_fused_equals_autograd(cell, on_grid=True, steps=1, **options)
    options |= {"bidirectional": True, "lengths": [3, 1, 4, 2, 4], "zoneout_h": 0.3}
    options |= {"zoneout_c": 0.4 if cell.states > 1 else 0, "proj_size": 0 if cell.reads_h else 6}
    assert_fused_equals_autograd(cell, **options)
