"""The attention kernel against its plain twin in float64."""

import pytest
import torch

from lm.bench.selfcheck import error
from lm.ops.attention import Window, attend


def random_window(steps, batch, heads, width, earlier, sharpness=0.3):
    angles = torch.randn(batch, steps, width // 2)
    return Window(
        projected=torch.randn(steps, batch, 3, heads, width) + 1,
        sharpness=sharpness * (1 + torch.rand(heads)),
        slopes=torch.rand(heads),
        cos=angles.cos(),
        sin=angles.sin(),
        old_keys=torch.randn(batch, heads, earlier, width),
        old_values=torch.randn(batch, heads, earlier, width),
        reached=(torch.rand(batch, earlier) < 0.7).float(),
    )


def results(window, fused, dtype, used):
    """Returns the outputs, and the gradients that random upstream ones on the `used` outputs give."""
    window = Window(*(tensor.to(dtype, copy=True) for tensor in window))
    inputs = [window.projected.requires_grad_(), window.sharpness.requires_grad_()]
    outputs = attend(window, fused)
    assert ("_Attend" in outputs[0].grad_fn.name()) == fused
    generator = torch.Generator().manual_seed(0)
    loss = sum((outputs[index] * torch.randn(outputs[index].shape, generator=generator)).sum() for index in used)
    return [*outputs, *torch.autograd.grad(loss, inputs, materialize_grads=True)]


@pytest.mark.parametrize("used", [[0], [0, 1, 2], [1]], ids=str)
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 4, 1), (7, 3, 2, 6, 0), (33, 5, 3, 50, 95), (40, 2, 1, 34, 3), (9, 2, 2, 16, 20, 20.0)], ids=str
)
def test_the_kernel_is_as_accurate_as_torchs_operations(sizes, used, threads):
    threads(3)
    window = random_window(*sizes)
    exact = results(window, False, torch.float64, used)
    allowed = 8 * max(error(results(window, False, torch.float32, used), exact), torch.finfo(torch.float32).eps)
    assert error(results(window, True, torch.float32, used), exact) <= allowed


def test_the_kernel_in_bfloat16():
    window = random_window(33, 5, 3, 50, 95)
    with torch.autocast("cpu"):
        found = results(window, True, torch.float32, [0])
    assert error(found, results(window, False, torch.float64, [0])) <= 4 * torch.finfo(torch.bfloat16).eps
