"""`model.head=softmax`: one linear map to the vocabulary."""

from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn

from lm.model.matrices import Embedding, uniform
from lm.model.predicting import losses_in
from lm.ops.head import cross_entropy, token_losses
from lm.ops.linear import linear
from lm.ops.sampling import Candidates
from lm.system.fields import Finite
from lm.system.validation import convert

Temperature = Annotated[Finite, Field(gt=0), "a finite number above 0"]


class Softmax(nn.Module):
    """Offers all three quicker ways to the targets' loss. The fused ones never hold tokens x vocabulary.

    Outside training its input is divided by `temperature`, which calibrates a model that has overfitted.
    """

    def __init__(
        self,
        width: int,
        vocab_size: int,
        temperature: float = 1.0,
        embedding: Embedding | None = None,
        backend: str = "fused",
    ) -> None:
        super().__init__()
        self.weight = uniform(vocab_size, width, 0.1) if embedding is None else embedding.weight
        self.bias = nn.Parameter(torch.zeros(vocab_size))
        self.fused = backend == "fused"
        self.temperature: float = convert(Temperature, temperature, "model.head_args.temperature")

    def _tempered(self, x: Tensor) -> Tensor:
        return x if self.training or self.temperature == 1 else x / self.temperature

    def forward(self, x: Tensor) -> Tensor:
        logits = linear(self._tempered(x), self.weight, self.fused) + self.bias
        return logits.log_softmax(-1)

    def total_loss(
        self,
        x: Tensor,
        targets: Tensor,
        scale: float,
        candidates: Candidates | None = None,
        adversarial: float = 0.0,
        sparse: bool = False,
        log_extras: Tensor | None = None,
    ) -> Tensor:
        """Returns `scale` times the summed loss, after adding any exp(log_extras) to the targets' probabilities."""
        return cross_entropy(
            self._tempered(x).flatten(0, -2),
            self.weight,
            self.bias,
            targets.flatten(),
            scale=scale,
            fused=self.fused,
            candidates=candidates,
            sparse=sparse,
            adversarial=adversarial,
            log_extras=None if log_extras is None else log_extras.flatten(),
        )

    def token_losses(self, x: Tensor, targets: Tensor) -> Tensor:
        if torch.is_grad_enabled():  # the fused losses have no gradients
            return losses_in(self(x), targets)
        arguments = (self._tempered(x).flatten(0, -2), self.weight, self.bias, targets.flatten())
        losses, _ = token_losses(*arguments, fused=self.fused)
        return losses.view(targets.shape)

    def losses_and_entropies(self, x: Tensor, targets: Tensor) -> Tensor:
        arguments = (self._tempered(x).flatten(0, -2), self.weight, self.bias, targets.flatten())
        losses, entropies = token_losses(*arguments, fused=self.fused, entropy=True)
        assert entropies is not None
        return torch.stack([losses, entropies], dim=-1).view(*targets.shape, 2)
