"""Computes the head's loss for each token under autograd, for a caller that weights the tokens differently."""

import torch
from torch import Tensor

from lm.ops.linear import linear
from lm.ops.rows import embed
from lm.ops.sampling import Candidates


def differentiable_losses(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    targets: Tensor,
    fused: bool,
    candidates: Candidates | None = None,
    adversarial: float = 0.0,
    sparse: bool = False,
) -> Tensor:
    """Returns the loss of each row of x [tokens, width], with the values and gradients of `head.cross_entropy`."""
    x = x.to(weight.dtype)
    if candidates is None:
        words = torch.arange(len(weight), device=x.device)
        rows, target_rows = weight, embed(targets, weight, sparse=False)
        offsets = bias
    else:
        words = candidates.words
        both = embed(torch.cat([words, targets]), weight, sparse, shared=True)
        rows, target_rows = both.split([len(words), len(targets)])
        offsets = bias.index_select(0, words) - candidates.log_chances

    logits = linear(x, rows, fused) + offsets  # [tokens, words]
    lowest = torch.finfo(logits.dtype).min
    of_others = logits.masked_fill_(words == targets[:, None], lowest).logsumexp(1)
    of_target = (x * target_rows).sum(1) + bias.index_select(0, targets)
    losses = torch.nn.functional.softplus(of_others - of_target)
    if not adversarial:
        return losses
    margins = adversarial * target_rows.detach().norm(dim=1) * x.norm(dim=1)
    harder = torch.nn.functional.softplus(of_others - of_target + margins)
    return harder + (losses - harder).detach()  # the adversary changes the gradients alone
