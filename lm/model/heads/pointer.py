"""`model.head=pointer`: a softmax that can also repeat a recent word (Merity, Xiong, Bradbury and Socher 2016).

One softmax shares the probability among the last `window` positions and a sentinel. A position gives its share to the
word that followed it. The sentinel's share goes to the vocabulary's own softmax.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.model.heads.softmax import Softmax
from lm.model.layers import LayerState
from lm.model.matrices import Embedding, Linear
from lm.ops.sampling import Candidates
from lm.system.fields import Count
from lm.system.validation import convert

_FIRST_SCORE = -6.0  # so that the pointer starts out quiet
_LEAST_PROBABILITY = torch.finfo(torch.float32).tiny


class _Shares(NamedTuple):
    sentinel: Tensor  # [steps, batch]
    positions: Tensor  # [steps, batch, positions]
    followers: Tensor  # [batch, positions]: the word after each
    state: LayerState


class Pointer(nn.Module):
    """Carries the last `window` positions: the key and the word of each, and 1 for those that the text has reached."""

    def __init__(
        self,
        width: int,
        vocab_size: int,
        window: int = 256,
        key_size: int = 64,
        embedding: Embedding | None = None,
        backend: str = "fused",
    ) -> None:
        super().__init__()
        self.window: int = convert(Count, window, "model.head_args.window")
        self.key_size: int = convert(Count, key_size, "model.head_args.key_size")
        self.softmax = Softmax(width, vocab_size, embedding=embedding, backend=backend)
        self.query_key_sentinel = Linear(width, 2 * key_size + 1, backend)
        self.score_by_place = nn.Parameter(torch.full((window,), _FIRST_SCORE))  # in the window, oldest first
        self.mixing_products = window * key_size  # for each token

    @property
    def bias(self) -> Tensor:
        return self.softmax.bias

    def initial_state(self, batch: int) -> LayerState:
        zeros = self.bias.new_zeros
        return zeros(batch, self.window, self.key_size), zeros(batch, self.window), zeros(batch, self.window)

    def _shares(self, x: Tensor, words: Tensor, state: LayerState) -> _Shares:
        steps = len(x)
        projected = self.query_key_sentinel(x).transpose(0, 1)  # [batch, steps, 2 x key size + 1]
        queries, new_keys, sentinel = projected.split([self.key_size, self.key_size, 1], dim=2)
        news = (new_keys, words.T, torch.ones_like(words.T))
        keys, inputs, reached = (torch.cat([old, new.to(old.dtype)], 1) for old, new in zip(state, news, strict=True))

        # The newest position has no follower yet, and no step of this window is after it.
        padded = nn.functional.pad(self.score_by_place, (steps - 1, steps - 1), value=-torch.inf)
        by_place = padded.unfold(0, self.window + steps - 1, 1).flip(0)  # [steps, positions]: the window slides on
        products = (queries * self.key_size**-0.5) @ keys[:, :-1].transpose(1, 2)
        scores = products + by_place + reached[:, None, :-1].log()
        shares = torch.cat([scores, sentinel.to(scores.dtype)], dim=2).softmax(2).transpose(0, 1)
        state = (keys[:, steps:], inputs[:, steps:], reached[:, steps:])
        return _Shares(shares[..., -1], shares[..., :-1], inputs[:, 1:].long(), state)

    def forward(self, x: Tensor, words: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        shares = self._shares(x, words, state)
        probabilities = self.softmax(x).exp() * shares.sentinel[..., None]
        probabilities = probabilities.scatter_add(2, shares.followers.expand_as(shares.positions), shares.positions)
        return probabilities.clamp(min=_LEAST_PROBABILITY).log(), shares.state

    def token_losses(
        self,
        x: Tensor,
        targets: Tensor,
        words: Tensor,
        state: LayerState,
        candidates: Candidates | None = None,
        adversarial: float = 0.0,
        sparse: bool = False,
    ) -> tuple[Tensor, LayerState]:
        shares = self._shares(x, words, state)
        of_vocabulary = torch.exp(-self.softmax.token_losses(x, targets, candidates, adversarial, sparse))
        pointed = (shares.positions * (shares.followers == targets[..., None])).sum(2)
        probabilities = shares.sentinel * of_vocabulary + pointed
        return -probabilities.clamp(min=_LEAST_PROBABILITY).log(), shares.state
