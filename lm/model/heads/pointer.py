"""`model.head=pointer`: a softmax that can also repeat a recent word (Merity, Xiong, Bradbury and Socher 2016).

One softmax shares the probability among the last `window` positions and a sentinel. A position gives its share to the
word that followed it. The sentinel's share goes to the vocabulary's own softmax.
"""

import torch
from pydantic import StrictBool
from torch import Tensor, nn

from lm.model.heads.softmax import Softmax
from lm.model.layers import LayerState
from lm.model.matrices import Embedding, Linear
from lm.model.predicting import at_places
from lm.ops.head import with_extras
from lm.ops.pointer import Choices, pointed, scores_of
from lm.ops.sampling import Candidates
from lm.system.fields import Count
from lm.system.validation import convert

_FIRST_SCORE = -6.0  # so that the pointer starts out quiet
_LEAST_PROBABILITY = torch.finfo(torch.float32).tiny


class Pointer(nn.Module):
    """Carries the last `window` positions: the key and the word of each, and 1 for those that the text has reached.

    A position's key is a linear map of the head's input there. With `follower_keys`, a second map of the next input is
    added to it, so that a step can also choose by the word that it would repeat.
    """

    def __init__(
        self,
        width: int,
        vocab_size: int,
        window: int = 256,
        key_size: int = 64,
        follower_keys: bool = False,
        embedding: Embedding | None = None,
        backend: str = "fused",
    ) -> None:
        super().__init__()
        self.window: int = convert(Count, window, "model.head_args.window")
        self.key_size: int = convert(Count, key_size, "model.head_args.key_size")
        self.follower_keys: bool = convert(StrictBool, follower_keys, "model.head_args.follower_keys")
        self.fused = backend == "fused"
        self.softmax = Softmax(width, vocab_size, embedding=embedding, backend=backend)
        self._sizes = [key_size, key_size, 1, key_size] if follower_keys else [key_size, key_size, 1]
        self.query_key_sentinel = Linear(width, sum(self._sizes), backend)
        self.score_by_place = nn.Parameter(torch.full((window,), _FIRST_SCORE))  # in the window, oldest first
        self.mixing_products = window * key_size  # for each token

    @property
    def bias(self) -> Tensor:
        return self.softmax.bias

    def initial_state(self, batch: int) -> LayerState:
        zeros = self.bias.new_zeros
        return zeros(batch, self.window, self.key_size), zeros(batch, self.window), zeros(batch, self.window)

    def _choices(self, x: Tensor, words: Tensor, state: LayerState) -> tuple[Choices, LayerState]:
        """Returns what each step can point to, and the next state. The positions are the state's, then these steps."""
        steps = len(x)
        old_keys, old_inputs, old_reached = state
        projected = self.query_key_sentinel(x).to(old_keys.dtype)
        queries, new_keys, sentinel, *of_followers = projected.split(self._sizes, dim=2)
        newest_keys = torch.cat([old_keys[:, -1:], new_keys.transpose(0, 1)], dim=1)  # [batch, 1 + steps, key size]
        if self.follower_keys:
            newest_keys = newest_keys + nn.functional.pad(of_followers[0].transpose(0, 1), (0, 0, 0, 1))
        keys = torch.cat([old_keys[:, :-1], newest_keys], dim=1)
        inputs = torch.cat([old_inputs, words.T.to(old_inputs.dtype)], dim=1)
        reached = torch.cat([old_reached, torch.ones_like(words.T, dtype=old_reached.dtype)], dim=1)
        choices = Choices(
            queries=queries * self.key_size**-0.5,
            sentinel=sentinel[..., 0],
            keys=keys,
            newest_keys=None if old_keys.requires_grad else newest_keys,
            offsets=self._offsets(steps),
            reached=reached,
            followers=inputs.long().roll(-1, dims=1),  # the newest position has none, but no step sees it
        )
        return choices, (keys[:, steps:], inputs[:, steps:], reached[:, steps:])

    def _offsets(self, steps: int) -> Tensor:
        """Returns `score_by_place` for each position and step. The window slides on by one position at each step."""
        padded = nn.functional.pad(self.score_by_place, (steps - 1, steps), value=-torch.inf)
        return padded.unfold(0, steps, 1).flip(1)

    def forward(self, x: Tensor, words: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        choices, state = self._choices(x, words, state)
        shares = scores_of(choices).softmax(2)
        of_positions, of_sentinel = shares[..., :-1], shares[..., -1:]
        probabilities = self.softmax(x).exp() * of_sentinel
        probabilities = probabilities.scatter_add(2, choices.followers.expand_as(of_positions), of_positions)
        return probabilities.clamp(min=_LEAST_PROBABILITY).log(), state

    def total_loss(
        self,
        x: Tensor,
        targets: Tensor,
        scale: float,
        words: Tensor,
        state: LayerState,
        candidates: Candidates | None = None,
        adversarial: float = 0.0,
        sparse: bool = False,
        places: Tensor | None = None,
    ) -> tuple[Tensor, LayerState]:
        # A target's probability is the sentinel's share x (its probability in the softmax + the pointer's odds).
        choices, state = self._choices(x, words, state)
        sentinel_losses, log_odds = pointed(choices, targets, self.fused)
        if places is not None:
            by_token = (x, targets, sentinel_losses, log_odds)
            x, targets, sentinel_losses, log_odds = (at_places(each, places) for each in by_token)
        rest = self.softmax.total_loss(x, targets, scale, candidates, adversarial, sparse, log_extras=log_odds)
        return scale * sentinel_losses.sum() + rest, state

    def token_losses(self, x: Tensor, targets: Tensor, words: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        choices, state = self._choices(x, words, state)
        sentinel_losses, log_odds = pointed(choices, targets, self.fused)
        return sentinel_losses + with_extras(self.softmax.token_losses(x, targets), log_odds), state
