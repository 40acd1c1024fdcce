"""The neural cache of Grave, Joulin and Usunier (2017).

A word's cache probability is the softmax weight, by similarity to the present hidden state, of
the recent positions at which that word came next. It is mixed with the model's own probability.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model.ensemble import Predictor
from lm.model.perplexity import Reading, read_windows

_BLOCK = 256
_SIZES = (500, 2000)
_SHARPNESSES = (1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0)  # theta times the mean squared norm of a state
_SHARES = (0.0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3)


class CacheSettings(NamedTuple):
    window: int
    theta: float
    share: float  # lambda in the paper


class Cache:
    """Remembers the hidden states and next words at a stream's last `size` positions, which must come in order."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._states: Tensor | None = None
        self._words: Tensor | None = None

    def probabilities(self, states: Tensor, words: Tensor, thetas: Sequence[float]) -> Tensor:
        """Returns each word's cache probability [thetas, positions], which is NaN at the stream's first position."""
        blocks = zip(states.split(_BLOCK), words.split(_BLOCK), strict=True)
        parts = [self._read_block(block_states, block_words, thetas) for block_states, block_words in blocks]
        return torch.cat(parts, dim=1)

    def _read_block(self, states: Tensor, words: Tensor, thetas: Sequence[float]) -> Tensor:
        keys = states if self._states is None else torch.cat([self._states, states])
        values = words if self._words is None else torch.cat([self._words, words])
        places = torch.arange(len(keys), device=keys.device)
        age = places[-len(states) :, None] - places  # [positions, keys]
        out_of_reach = (age < 1) | (age > self._size)
        similarity = (states @ keys.T).masked_fill_(out_of_reach, -torch.inf)
        matches = (words[:, None] == values).to(states.dtype)
        self._states = keys[-self._size :]
        self._words = values[-self._size :]
        rows = []
        for theta in thetas:
            attention = (theta * similarity).softmax(1)
            rows.append(attention.mul_(matches).sum(1))
        return torch.stack(rows)


def _mix(losses: Tensor, cached: Tensor, share: float) -> Tensor:
    losses = losses.double()
    weight = losses.new_tensor(share)
    from_model = (1 - weight).log() - losses
    from_cache = (weight * cached.double()).log()
    mixed = -torch.logaddexp(from_model, from_cache)
    return torch.where(cached.isnan(), losses, mixed)


def cached_losses(model: Predictor, windows: Iterable[Window], settings: CacheSettings) -> Iterable[Tensor]:
    cache = Cache(settings.window)
    for window, losses, states in read_windows(model, windows):
        words = window.targets.flatten().to(model.device)
        cached = cache.probabilities(states, words, [settings.theta])[0]
        yield _mix(losses, cached, settings.share)


def tune_cache(model: Predictor, windows: Iterable[Window]) -> CacheSettings:
    """Returns the cache settings with the lowest loss on `windows`, which must be validation text."""
    return best_cache(read_windows(model, windows))


def best_cache(readings: Iterable[Reading]) -> CacheSettings:
    caches = {size: Cache(size) for size in _SIZES}
    thetas: list[float] = []
    totals: dict[CacheSettings, float] = {}
    for window, losses, states in readings:
        if not thetas:
            norm = max(float(states.square().sum(1).mean()), 1e-12)
            thetas = [float(f"{sharpness / norm:.3g}") for sharpness in _SHARPNESSES]
        words = window.targets.flatten().to(states.device)
        for size, cache in caches.items():
            rows = cache.probabilities(states, words, thetas)
            for theta, cached in zip(thetas, rows, strict=True):
                for share in _SHARES:
                    key = CacheSettings(size, theta, share)
                    totals[key] = totals.get(key, 0.0) + float(_mix(losses, cached, share).sum())
    return min(totals, key=totals.__getitem__)
