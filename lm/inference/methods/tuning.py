"""The ways of predicting a stream, each tuned on validation text: static, cache, dynamic, ngram, and their mixtures."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lm.data.batches import EVALUATION_TOKENS, Window, unbroken_windows
from lm.data.ngram import KneserNey
from lm.inference.methods import dynamic
from lm.inference.methods.cache import Cache, CacheSettings, best_cache, cached_losses, tune_cache
from lm.inference.methods.ngram import NgramReader, build_ngram
from lm.model import LanguageModel
from lm.model.ensemble import Predictor
from lm.model.perplexity import Reading, read_windows
from lm.system.errors import ArgumentError

MIXABLE = ("cache", "dynamic", "ngram")
_TUNING_TOKENS = 100_000
_DYNAMIC_WINDOW = 100 * dynamic.SEGMENT
_SHARE_ROUNDS = 200


class Method(NamedTuple):
    losses: Callable[[Iterable[Window]], Iterable[Tensor]]  # of each window of one stream
    settings: dict[str, float]
    window_tokens: int = EVALUATION_TOKENS


def check_method(name: str) -> None:
    if name not in ("static", "ngram_alone") and not set(name.split("+")) <= set(MIXABLE):
        raise ArgumentError(
            f"there is no method {name}; use static, ngram_alone, or any of {', '.join(MIXABLE)} joined by +"
        )


def static_method(model: Predictor) -> Method:
    return Method(lambda windows: (losses for _, losses, _ in read_windows(model, windows)), {})


class Tuner:
    """Builds tuned methods, and caches the parts that they share. Only the n-gram requires `training`."""

    def __init__(self, model: Predictor, validation: np.ndarray, training: np.ndarray | None = None) -> None:
        self._model = model
        self._validation = validation[:_TUNING_TOKENS]
        self._training = training

    def method(self, name: str) -> Method:
        check_method(name)
        if name == "static":
            return static_method(self._model)
        if name == "ngram_alone":
            return Method(self._ngram_losses, {})
        parts = set(name.split("+"))
        if parts == {"cache"}:
            cache = tune_cache(self._model, unbroken_windows([self._validation]))
            return Method(lambda windows: cached_losses(self._model, windows, cache), cache._asdict())
        if parts == {"dynamic"}:
            return Method(self._dynamic_losses, self._dynamic._asdict(), _DYNAMIC_WINDOW)
        return self._mixture(parts)

    @property
    def _network(self) -> LanguageModel:
        if not isinstance(self._model, LanguageModel):
            raise ArgumentError("dynamic evaluation trains one model, and this is an ensemble; drop one of the two")
        return self._model

    @functools.cached_property
    def _ngram(self) -> KneserNey:
        if self._training is None:
            raise ValueError("an n-gram needs the training ids")
        return build_ngram(self._training, self._model.vocab_size)

    @functools.cached_property
    def _statistics(self) -> dynamic.Statistics | None:
        return None if self._training is None else dynamic.gradient_statistics(self._network, self._training)

    @functools.cached_property
    def _dynamic(self) -> dynamic.DynamicSettings:
        return dynamic.tune_dynamic(self._network, self._validation, self._statistics)

    def _read_dynamically(self, windows: Iterable[Window]) -> Iterator[Reading]:
        return dynamic.read_dynamically(self._network, windows, self._dynamic, self._statistics)

    def _dynamic_losses(self, windows: Iterable[Window]) -> Iterator[Tensor]:
        return (losses for _, losses, _ in self._read_dynamically(windows))

    def _ngram_losses(self, windows: Iterable[Window]) -> Iterator[Tensor]:
        reader = NgramReader(self._ngram)
        return (-reader.probabilities(window.targets.flatten()).log() for window in windows)

    def _mixture(self, parts: set[str]) -> Method:
        settings: dict[str, float] = {}
        read: Callable[[Iterable[Window]], Iterator[Reading]] = functools.partial(read_windows, self._model)
        if "dynamic" in parts:
            read = self._read_dynamically
            settings |= self._dynamic._asdict()
        ngram = self._ngram if "ngram" in parts else None
        readings = list(read(unbroken_windows([self._validation], _DYNAMIC_WINDOW)))
        cache = best_cache(readings) if "cache" in parts else None
        if cache is not None:
            settings |= {"window": cache.window, "theta": cache.theta}
        shares = best_shares(torch.cat(list(_log_probabilities(readings, cache, ngram)), dim=1))
        names = [f"{part}_share" for part in ("cache", "ngram") if part in parts]
        settings |= dict(zip(names, shares[1:].round(decimals=4).tolist(), strict=True))

        def losses(windows: Iterable[Window]) -> Iterator[Tensor]:
            for rows in _log_probabilities(read(windows), cache, ngram):
                yield -(rows + shares.log()[:, None]).logsumexp(0)

        return Method(losses, settings, _DYNAMIC_WINDOW)


def _log_probabilities(
    readings: Iterable[Reading], cache: CacheSettings | None, ngram: KneserNey | None
) -> Iterator[Tensor]:
    """Yields each window's log-probabilities [predictors, tokens].

    The network's row is first, then the cache's and the n-gram's if they are used.
    """
    recent = None if cache is None else Cache(cache.window)
    reader = None if ngram is None else NgramReader(ngram)
    for window, losses, states in readings:
        words = window.targets.flatten().to(states.device)
        of_network = -losses.double()
        rows = [of_network]
        if cache is not None and recent is not None:
            of_cache = recent.probabilities(states, words, [cache.theta])[0].double().log()
            rows.append(torch.where(of_cache.isnan(), of_network, of_cache))  # the cache starts empty
        if reader is not None:
            rows.append(reader.probabilities(words).log())
        yield torch.stack(rows)


def best_shares(log_probabilities: Tensor) -> Tensor:
    """Returns each predictor's share in the mixture with the lowest loss, found by expectation-maximisation.

    `log_probabilities` is [predictors, tokens].
    """
    chances = log_probabilities.softmax(0)  # only their ratios matter
    shares = chances.new_full((len(chances),), 1 / len(chances))
    for _ in range(_SHARE_ROUNDS):
        weighted = shares[:, None] * chances
        shares = (weighted / weighted.sum(0)).mean(1)
    return shares
