"""The neural cache of Grave, Joulin and Usunier (2017).

A word's cache probability is the softmax weight, by similarity to the present hidden state, of
the recent positions at which that word came next. It is mixed with the model's own probability.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lm.data.batches import Window
from lm.model import LanguageModel
from lm.model.perplexity import read_windows

_BLOCK = 256
_SIZES = (500, 2000)
_SHARPNESSES = (1.0, 2.0, 3.0, 4.0, 6.0, 8.0, 12.0)  # theta times the mean squared norm of a state
_SHARES = (0.0, 0.025, 0.05, 0.075, 0.1, 0.125, 0.15, 0.2, 0.25, 0.3)


class CacheSettings(NamedTuple):
    window: int
    theta: float
    share: float  # lambda in the paper


class Cache:
    """Is shown a stream's positions in order, and remembers the last `size`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._states: Tensor | None = None
        self._words: Tensor | None = None

    def probabilities(self, states: Tensor, words: Tensor, thetas: Sequence[float]) -> Tensor:
        """[thetas, positions]: each word's cache probability; NaN at the stream's first position."""
        blocks = zip(states.split(_BLOCK), words.split(_BLOCK), strict=True)
        return torch.cat([self._block(x, w, thetas) for x, w in blocks], dim=1)

    def _block(self, states: Tensor, words: Tensor, thetas: Sequence[float]) -> Tensor:
        keys = states if self._states is None else torch.cat([self._states, states])
        values = words if self._words is None else torch.cat([self._words, words])
        places = torch.arange(len(keys), device=keys.device)
        age = places[-len(states) :, None] - places
        similarity = (states @ keys.T).masked_fill_((age < 1) | (age > self._size), -torch.inf)
        matches = (words[:, None] == values).to(states.dtype)
        self._states, self._words = keys[-self._size :], values[-self._size :]
        return torch.stack([(theta * similarity).softmax(1).mul_(matches).sum(1) for theta in thetas])


def _mix(losses: Tensor, cached: Tensor, share: float) -> Tensor:
    losses = losses.double()
    weight = losses.new_tensor(share)
    mixed = -torch.logaddexp((1 - weight).log() - losses, (weight * cached.double()).log())
    return torch.where(cached.isnan(), losses, mixed)


def cached_losses(model: LanguageModel, windows: Iterable[Window], settings: CacheSettings) -> Iterable[Tensor]:
    cache = Cache(settings.window)
    for window, losses, states in read_windows(model, windows):
        cached = cache.probabilities(states, window.targets.flatten().to(model.device), [settings.theta])[0]
        yield _mix(losses, cached, settings.share)


def tune_cache(model: LanguageModel, windows: Iterable[Window]) -> CacheSettings:
    """The settings with the lowest loss on `windows`, which must be validation text."""
    caches = {size: Cache(size) for size in _SIZES}
    thetas: list[float] = []
    totals: dict[CacheSettings, float] = {}
    for window, losses, states in read_windows(model, windows):
        if not thetas:
            norm = max(float(states.square().sum(1).mean()), 1e-12)
            thetas = [float(f"{sharpness / norm:.3g}") for sharpness in _SHARPNESSES]
        for size, cache in caches.items():
            rows = cache.probabilities(states, window.targets.flatten().to(model.device), thetas)
            for theta, cached in zip(thetas, rows, strict=True):
                for share in _SHARES:
                    key = CacheSettings(size, theta, share)
                    totals[key] = totals.get(key, 0.0) + float(_mix(losses, cached, share).sum())
    return min(totals, key=totals.__getitem__)
