"""The head and the update against stock PyTorch, for any device."""

import math

import torch
import torch.nn.functional as F

from lm.bench.selfcheck import error
from lm.ops.head import cross_entropy, token_losses
from lm.ops.sampling import Sampler
from lm.ops.update import OPTIMIZERS, Rule, Slot, update
from lm.rnn import matrix_scan


def check_head(
    device,
    fused,
    tokens,
    width,
    words,
    sampled=0,
    spread=0.5,
    tolerance=2e-5,
    sparse=False,
    adversarial=0.0,
    extra=False,
):
    torch.manual_seed(0)
    values = [spread * torch.randn(tokens, width), torch.randn(words, width), torch.randn(words)]
    targets = torch.randint(words, (tokens,))
    targets[::2] = 0  # repeated, and certain to be among the sampled words
    candidates = Sampler(10_000 // torch.arange(1, words + 1), sampled)() if sampled else None

    x, weight, bias = exact = [value.double().requires_grad_() for value in values]
    logits = seen = F.linear(x, weight, bias)
    if sampled:
        offsets = torch.full((tokens, words), -math.inf, dtype=torch.float64)
        offsets[:, candidates.words] = -candidates.log_chances.double()
        seen = logits + offsets.scatter(1, targets[:, None], 0.0)
        candidates = type(candidates)(*(part.to(device) for part in candidates))
    expected = 0.25 * F.cross_entropy(seen, targets, reduction="sum")
    push = adversarial * weight[targets].norm(dim=1, keepdim=True) * F.normalize(x)
    attacked = seen.scatter_add(1, targets[:, None], -(push.detach() * x).sum(1, keepdim=True))
    differentiated = 0.25 * F.cross_entropy(attacked, targets, reduction="sum")

    ours = inputs = [value.to(device).requires_grad_() for value in values]
    options = {"candidates": candidates, "sparse": sparse, "adversarial": adversarial}
    if extra:
        log_extras = (3 * torch.randn(tokens) - 9).index_fill(0, torch.arange(0, tokens, 3), -math.inf)
        exact = [*exact, log_extras.double().requires_grad_()]
        options["log_extras"] = log_extras.to(device).requires_grad_()
        inputs = [*ours, options["log_extras"]]
        plain, harder = (F.cross_entropy(each, targets, reduction="none") for each in (seen, attacked))
        probabilities = torch.exp(-harder - (plain - harder).detach())  # the adversary changes the gradients alone
        expected = differentiated = -0.25 * (probabilities + exact[-1].exp()).log().sum()
    loss = cross_entropy(*ours, targets.to(device), scale=0.25, fused=fused, **options)
    gradients = [gradient.to_dense() for gradient in torch.autograd.grad(3 * loss, inputs)]
    assert error([loss, *gradients], [expected, *torch.autograd.grad(3 * differentiated, exact)]) < tolerance

    losses = F.cross_entropy(logits, targets, reduction="none")
    assert error([token_losses(*ours, targets.to(device), fused=fused)[0]], [losses]) < tolerance
    _, entropies = token_losses(*ours, targets.to(device), fused=fused, entropy=True)
    expected = torch.special.entr(logits.softmax(1)).sum(1).detach()
    assert (entropies.cpu() - expected).abs().max() < tolerance * logits.abs().max().clamp(min=1)


def rule(optimizer, step=1):
    return Rule(OPTIMIZERS.index(optimizer), 2.0, 0.1, 0.9, 0.99, 1e-8, 1 - 0.9**step, 1 - 0.99**step, 0.25)


def check_update(device, fused, optimizer, shapes, steps=3, sparse=False):
    torch.manual_seed(0)
    exact = [torch.randn(shape).double().requires_grad_() for shape in shapes]
    weights, averages = ([w.detach().float().to(device) for w in exact] for _ in range(2))
    expected_averages = [w.detach().clone() for w in exact]
    moments = [[torch.zeros_like(w) if optimizer == "adamw" else None for _ in range(2)] for w in weights]
    decays = [(0.05, 0.0, 0.2)[index % 3] for index in range(len(shapes))]
    groups = [{"params": [weight], "weight_decay": decay} for weight, decay in zip(exact, decays, strict=True)]
    stock = torch.optim.AdamW(groups, 0.1, (0.9, 0.99)) if optimizer == "adamw" else torch.optim.SGD(groups, 0.1)
    for step in range(1, steps + 1):
        gradients = [torch.randn(shape) * (1 if step % 2 else 1e-3) for shape in shapes]  # clipped, then not
        if sparse:
            rows = torch.randint(shapes[0][0], (1, 90))
            gradients[0] = torch.sparse_coo_tensor(rows, gradients[0][:90], shapes[0], check_invariants=True)
        for weight, gradient in zip(exact, gradients, strict=True):
            weight.grad = gradient.to_dense().double()
        norms = torch.stack([weight.grad.norm() for weight in exact])
        torch.nn.utils.clip_grad_norm_(exact, 2.0)
        stock.step()
        for average, weight in zip(expected_averages, exact, strict=True):
            average.lerp_(weight.detach(), 0.25)
        parts = zip(weights, gradients, moments, averages, decays, strict=True)
        slots = [Slot(w, g.to(device), *m, a, decay) for w, g, m, a, decay in parts]
        found = update(slots, rule(optimizer, step), fused)
        assert error([found, *weights, *averages], [norms, *exact, *expected_averages]) < 1e-5


def check_refusal(device, fused):
    for bad in (math.nan, math.inf):
        slots = [Slot(*torch.ones(5, 40, device=device), weight_decay=0.05) for _ in range(2)]
        slots[1].gradient[7] = bad
        assert update(slots, rule("adamw"), fused).isfinite().tolist() == [True, False]
        assert all((part == 1).all() for slot in slots for part in (slot.weight, *slot[2:5]))


def check_matrix_scan(backend, shape, has_beta, by_row, decays, device="cpu"):
    """Holds the outputs, the final state and every gradient to 1e-4 of their largest values in a float64 loop."""
    steps, batch, heads, key, value = shape
    log_decay = -torch.rand(steps, batch, heads, *([key] if by_row else []))
    log_decay = {"none": 0 * log_decay, "weak": 0.3 * log_decay, "mixed": 40 * log_decay**9, "strong": log_decay - 39}[
        decays
    ]
    inputs = [
        torch.randn(steps, batch, heads, key),
        torch.nn.functional.normalize(torch.randn(steps, batch, heads, key), dim=3),
        torch.randn(steps, batch, heads, value),
        log_decay,
        2 * torch.rand(steps, batch, heads) if has_beta else None,
        torch.randn(batch, heads, key, value),
    ]
    upstream = [torch.randn_like(inputs[2]), torch.randn_like(inputs[5])]

    def figures(backend, *place):
        given = [None if each is None else each.to(*place).requires_grad_() for each in inputs]
        results = matrix_scan(*given, backend=backend)
        leaves = [each for each in given if each is not None]
        return [*results, *torch.autograd.grad(results, leaves, [each.to(*place) for each in upstream])]

    for found, expected in zip(figures(backend, device), figures("unrolled", torch.float64), strict=True):
        assert (found.cpu() - expected).abs().max() <= 1e-4 * expected.abs().max()
