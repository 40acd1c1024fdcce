"""Chooses the width at which any architecture has the number of weights that `model.parameters` asks for."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from lm.data.corpus import Corpus
from lm.model import LanguageModel, sizes
from lm.system import memory
from lm.system.errors import UserError
from lm.training.config import Config, Recipe

_MULTIPLIERS = {"k": 1e3, "K": 1e3, "M": 1e6, "B": 1e9}
_NEAR = 0.01  # a round width is preferred if it is within this share of the count
_TOLERATED = 0.1
_WIDEST = 1 << 20
_COARSE_STEP = 48  # a layer that divides its width among heads is likely to take multiples of this
_SEARCHED = 64  # widths on each side


def fit_to_parameters(config: Config, corpus: Callable[[], Corpus]) -> Config:
    recipe = config.model
    assert recipe.parameters is not None
    key = recipe.width_key
    if f"model.{key}" in config.given_keys:
        raise UserError(f"model.parameters chooses model.{key}; drop one of the two")
    if config.init_from is not None:
        if "model.parameters" in config.given_keys:
            raise UserError("init_from= brings its own shape; drop model.parameters")
        return replace(config, model=replace(recipe, parameters=None))
    wanted = _as_number(recipe.parameters)
    if not 1 <= wanted < math.inf:
        raise UserError(f"model.parameters={recipe.parameters} is not valid; use a count such as 2.5M")
    memory.require(int(4 * wanted), f"a model of {wanted:,.0f} weights", "lower model.parameters")
    search = _Search(recipe, key, len(corpus().vocabulary), wanted)
    return replace(config, model=search.at(search.best_width()))


def _as_number(count: float | str) -> float:
    return float(count[:-1]) * _MULTIPLIERS[count[-1]] if isinstance(count, str) else count


class _Search:
    def __init__(self, recipe: Recipe, key: str, vocab_size: int, wanted: float) -> None:
        self._recipe = recipe
        self._key = key
        self._vocab_size = vocab_size
        self._wanted = wanted
        self._count = functools.cache(self._count_weights)
        self._refusal: UserError | None = None  # of the last width that a part would not take

    def at(self, width: int) -> Recipe:
        return replace(self._recipe, **{self._key: width})  # type: ignore[arg-type]

    def _count_weights(self, width: int) -> int | None:
        """Returns the number of weights that train at this width, or None if a part cannot be built at it."""
        try:
            network = sizes.outline(self.at(width), self._vocab_size)
        except UserError as error:
            self._refusal = error
            return None
        held_at_zero = [] if self._recipe.recurrent_bias else network.named_parameters()
        return sizes.count_weights(network) - sum(bias.numel() for name, bias in held_at_zero if "bias_hh" in name)

    def _is_enough(self, width: int) -> bool:
        """Whether the first width from this one up that can be built has the wanted weights."""
        count = next(filter(None, map(self._count, range(width, width + _SEARCHED + 1))), None)
        if count is None:
            assert self._refusal is not None
            raise self._refusal
        return count >= self._wanted

    def _crossing(self) -> int:
        """Returns the narrowest width that is enough."""
        low, high = 0, _COARSE_STEP
        while not self._is_enough(high):
            if high > _WIDEST or self._count(high) == self._count(2 * high) is not None:
                raise UserError(f"model.{self._key} does not change the number of weights; drop model.parameters")
            low, high = high, 2 * high
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (low, middle) if self._is_enough(middle) else (middle, high)
        return high

    def _error(self, width: int) -> float:
        return abs((self._count(width) or 0) / self._wanted - 1)

    def _runs(self, width: int) -> bool:
        """Whether the user's parts run at this width. They may be built at one that their `forward` cannot divide."""
        if not self._recipe.own_parts:
            return True
        try:
            with torch.no_grad(), torch.random.fork_rng(devices=[]):
                network = LanguageModel(self.at(width), self._vocab_size, "unrolled").eval()
                network.log_probabilities(network(torch.zeros(2, 2, dtype=torch.int64)))
        except Exception:  # the parts are anyone's, and their own check says what is wrong
            return False
        return True

    def best_width(self) -> int:
        """Returns the width that comes closest, or a near one that is a multiple of 8, since those are quicker."""
        crossing = self._crossing()
        by_distance = sorted(range(max(1, crossing - _SEARCHED), crossing + _SEARCHED), key=lambda w: abs(w - crossing))
        eights = [width for width in by_distance if width % 8 == 0][:2]
        preferred = [width for width in sorted(eights, key=self._error) if self._error(width) <= _NEAR]
        for width in preferred:
            if self._runs(width):
                return width
        tolerated = sorted((width for width in by_distance if self._error(width) <= _TOLERATED), key=self._error)
        if tolerated:
            return next(filter(self._runs, tolerated), tolerated[0])
        nearest = self._count(min(by_distance, key=self._error))
        raise UserError(
            f"model.parameters={self._recipe.parameters} cannot be met: the nearest model.{self._key} gives "
            f"{nearest:,} weights; ask for that, or change the embedding, the vocabulary or the layers"
        )
