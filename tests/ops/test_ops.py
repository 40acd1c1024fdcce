import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from lm.ops.head import cross_entropy, token_losses
from lm.ops.linear import product
from lm.ops.penalties import mean_square, mean_square_change
from lm.ops.sampling import Sampler, inclusion_chances
from tests import references

CPU = torch.device("cpu")
SIZES = st.sampled_from([1, 3, 7, 33, 200, 801, 1601])


@settings(max_examples=60)
@given(st.sampled_from([1, 5, 33, 211]), SIZES, SIZES, st.booleans(), st.booleans(), st.booleans())
def test_products_are_exact_on_small_integers(rows, depth, columns, transpose_a, transpose_b, bfloat16):
    a, b = torch.randint(-9, 9, (rows, depth)).float(), torch.randint(-9, 9, (depth, columns)).float()
    with torch.autocast("cpu", enabled=bfloat16):
        found = product(a.T.contiguous().T if transpose_a else a, b.T.contiguous().T if transpose_b else b)
    assert torch.equal(found, a @ b)


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(
    "case",
    [
        {"tokens": 1, "width": 1, "words": 2},
        {"tokens": 531, "width": 33, "words": 701},
        {"tokens": 401, "width": 513, "words": 301, "spread": 0.1},  # in longer chunks
        {"tokens": 250, "width": 7, "words": 30_000},  # more than the kernel keeps
        {"tokens": 40, "width": 33, "words": 701, "spread": 100},  # exp would overflow
        {"tokens": 40, "width": 33, "words": 701, "spread": 1e10},
        {"tokens": 531, "width": 33, "words": 701, "sampled": 250},
        {"tokens": 31, "width": 33, "words": 701, "sampled": 250, "sparse": True},
        {"tokens": 531, "width": 33, "words": 701, "adversarial": 0.05},
        {"tokens": 531, "width": 33, "words": 701, "sampled": 250, "adversarial": 0.05},
        {"tokens": 531, "width": 33, "words": 701, "extra": True},
        {"tokens": 531, "width": 33, "words": 701, "extra": True, "sampled": 250, "adversarial": 0.05},
    ],
    ids=str,
)
def test_head_matches_cross_entropy(case, count, fused, threads):
    threads(count)
    references.check_head(CPU, fused, **case)


@pytest.mark.parametrize("fused", [True, False])
def test_head_in_bfloat16(fused):
    with torch.autocast("cpu"):
        references.check_head(CPU, fused, 301, 33, 701, tolerance=4 * torch.finfo(torch.bfloat16).eps)


@pytest.mark.parametrize("fused", [True, False])
def test_head_never_makes_a_tensor_of_tokens_by_vocabulary(fused):
    sizes = []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((500, 4), (50_000, 4), (50_000,)))
    targets = torch.zeros(500, dtype=torch.int64)
    with Sizes():
        cross_entropy(x, weight, bias, targets, scale=1.0, fused=fused).backward()
        token_losses(x, weight, bias, targets, fused=fused, entropy=True)
    assert weight.numel() <= max(sizes) < 500 * 50_000 / 10


def test_head_refuses_a_target_outside_the_vocabulary():
    with pytest.raises(ValueError, match="from 0 to 4, got 5"):
        token_losses(torch.zeros(1, 3), torch.zeros(5, 3), torch.zeros(5), torch.tensor([5]), fused=True)


def test_sampled_words_are_distinct_and_come_with_their_stated_chances():
    torch.manual_seed(0)
    counts = 1000 // torch.arange(1, 61)
    chances, sampler = inclusion_chances(counts, 20), Sampler(counts, 20)
    assert chances.sum() == pytest.approx(20) and chances[0] == 1
    torch.testing.assert_close(chances[20:] / chances[20], counts[20:].double() / counts[20])
    draws = torch.stack([sampler().words for _ in range(4000)])
    assert (draws.diff() > 0).all()
    assert (draws.flatten().bincount(minlength=60) / 4000 - chances).abs().max() < 0.04


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
@pytest.mark.parametrize("sparse", [False, True])
def test_update_matches_torch(fused, optimizer, sparse, threads):
    threads(3)
    references.check_update(CPU, fused, optimizer, [(300, 33), (130, 130), (5,), (1, 1)], sparse=sparse)


@pytest.mark.parametrize("fused", [True, False])
def test_update_refuses_a_non_finite_gradient(fused):
    references.check_refusal(CPU, fused)


@pytest.mark.parametrize("steps", [1, 2, 35])
@pytest.mark.parametrize("transposed", [False, True])
def test_penalties_match_autograd(steps, transposed):
    torch.manual_seed(0)
    x = torch.randn(5, steps, 301).transpose(0, 1) if transposed else torch.randn(steps, 5, 301)
    x.requires_grad_()
    change = x.diff(dim=0).square().mean() if steps > 1 else 0 * x.sum()
    for penalty, expected in ((mean_square, x.square().mean()), (mean_square_change, change)):
        with torch.autocast("cpu"):
            found = penalty(x)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(x.numel() * value, x) for value in (found, expected)))
