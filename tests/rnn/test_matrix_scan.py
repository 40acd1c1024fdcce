"""The matrix scan on every backend, against its loop in float64."""

import pytest
import torch

import lm
from lm.ops.norm import gated
from lm.rnn import matrix_scan
from lm.rnn.matrix.chunks import unit_lower_inverse
from tests import references

SHAPES = [(1, 1, 1, 1, 1), (7, 3, 2, 5, 33), (37, 2, 3, 48, 17), (9, 1, 2, 17, 100)]  # steps, batch, heads, key, value


@pytest.mark.parametrize("backend", ["fused", "cudnn", "unrolled"])
@pytest.mark.parametrize("has_beta", [False, True])
@pytest.mark.parametrize("by_row", [False, True])
@pytest.mark.parametrize("decays", ["none", "weak", "mixed", "strong"])
def test_outputs_states_and_gradients_match_float64(backend, has_beta, by_row, decays):
    for shape in SHAPES:
        references.check_matrix_scan(backend, shape, has_beta, by_row, decays)


def test_the_loop_is_the_recurrence_that_is_documented():
    q, k, v = torch.randn(3, 4, 1, 1, 3, dtype=torch.float64)
    log_decay, beta = -torch.rand_like(k), torch.rand(4, 1, 1, dtype=torch.float64)
    state = torch.zeros(3, 3, dtype=torch.float64)
    for step in range(4):
        state = torch.diag(log_decay[step, 0, 0].exp()) @ state
        state += beta[step, 0, 0] * torch.outer(k[step, 0, 0], v[step, 0, 0] - state.T @ k[step, 0, 0])
    for backend in ("unrolled", "fused"):
        output, final = matrix_scan(q, k, v, log_decay, beta, backend=backend)
        torch.testing.assert_close((output[-1, 0, 0], final[0, 0]), (state.T @ q[-1, 0, 0], state))


def test_the_kernel_takes_strided_inputs_and_any_number_of_threads(threads):
    wide = torch.randn(12, 5, 3, 40, requires_grad=True)
    shared = torch.randn(12, 5, 1, 20, requires_grad=True)
    found = []
    for backend, count in [("unrolled", 1), ("fused", 1), ("fused", 4)]:
        threads(count)
        output, _ = matrix_scan(
            shared.expand(-1, -1, 3, -1), wide[..., 20:], wide[..., ::2], -wide[..., 0].abs(), backend=backend
        )
        found.append([output, *torch.autograd.grad(output.sin().sum(), [wide, shared])])
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(found[1], found[2], rtol=0, atol=0)


@pytest.mark.parametrize("backend", ["fused", "cudnn"])
def test_a_decay_of_zero_forgets_and_only_the_state_may_be_used(backend):
    q, k, v = torch.randn(3, 6, 2, 2, 4, requires_grad=True)
    log_decay = torch.zeros(6, 2, 2)
    log_decay[3] = -torch.inf
    _, state = matrix_scan(q, k, v, log_decay, backend=backend)
    torch.testing.assert_close(state, torch.einsum("tbhk,tbhv->bhkv", k[3:], v[3:]))
    (gradient,) = torch.autograd.grad(state.sum(), v)
    assert not gradient[:3].any() and gradient[3:].all()


def test_the_kernel_saves_no_state_for_each_step():
    q, k, v = torch.randn(3, 256, 1, 1, 64, requires_grad=True)
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: sizes.append(tensor.numel()), lambda _: None):
        matrix_scan(q, k, v, torch.zeros(256, 1, 1), torch.ones(256, 1, 1))
    assert sum(sizes) < 256 * 64 * 64 / 10


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"q": torch.zeros(2, 1, 1, 4)}, "q: expected shape"),
        ({"state": torch.zeros(1, 1, 5, 3)}, "state: expected shape"),
        ({"beta": 1.0}, "beta: expected a tensor"),
        ({"backend": "triton"}, "expected one of fused"),
    ],
)
def test_a_wrong_argument_is_named(change, words):
    keys = torch.zeros(2, 1, 1, 3)
    with pytest.raises((ValueError, TypeError, RuntimeError), match=words):
        matrix_scan(**{"q": keys, "k": keys, "v": torch.zeros(2, 1, 1, 5), "log_decay": torch.zeros(2, 1, 1)} | change)


@pytest.mark.parametrize("size", [1, 7, 32])
def test_the_inverse_that_a_gpu_uses_keeps_its_digits_when_keys_repeat(size):
    system = torch.stack([torch.full((size, size), 1.9), torch.ones(size, size), torch.randn(size, size) / 4])
    expected = (system.double().tril(-1) + torch.eye(size)).inverse()
    torch.testing.assert_close(unit_lower_inverse(system), expected.float(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("vectorize", [False, True])
def test_second_derivatives_are_those_of_the_loop(vectorize):
    x, log_decay = torch.randn(5, 2, 3, 4) / 2, -torch.rand(5, 2, 3)

    def derivatives(backend):
        def total(x):
            return matrix_scan(x, x, x, log_decay, x[..., 0].sigmoid(), backend=backend)[0].sum((0, 1, 2))

        first = torch.autograd.functional.jacobian(total, x, vectorize=vectorize)
        return first, torch.autograd.functional.hessian(lambda x: total(x).sum(), x, vectorize=vectorize)

    torch.testing.assert_close(derivatives("fused"), derivatives("unrolled"), rtol=1e-4, atol=1e-4)


def test_a_kernel_with_no_second_derivative_refuses_one():
    x = torch.randn(3, 8, requires_grad=True)
    with pytest.raises(lm.UserError, match="no second derivative"):
        torch.autograd.grad(gated(x, x, fused=True).sum(), x, create_graph=True)
