"""Runs a model one word at a time, for a batch of hypotheses."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lm.data.vocabulary import EOS_ID
from lm.inference.fused_decoder import FusedDecoder
from lm.model import LanguageModel, State
from lm.model.ensemble import Predictor
from lm.model.network import carried
from lm.system.errors import ArgumentError

Ids = Sequence[int] | Tensor | np.ndarray


class DecoderState:
    """Holds what the network remembers of each hypothesis.

    `state[[0, 0, 2]]` picks rows as a tensor's index does. A step returns a new state and leaves this one unchanged.
    """

    def __init__(self, rows: Tensor, others: Sequence[Tensor] = ()) -> None:
        self.rows = rows  # [hypotheses, all widths]: a classic network's parts side by side, or else one zero
        self.others = list(others)  # any other network's parts

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, index: int | slice | Ids) -> "DecoderState":
        try:
            rows = torch.atleast_2d(self.rows[index, :])
        except (IndexError, TypeError, RuntimeError, ValueError):
            raise ArgumentError(
                f"a state of {len(self)} hypotheses has no rows {index}; "
                f"give numbers from 0 to {len(self) - 1} in a list"
            ) from None
        return DecoderState(rows, [part[index, ...].reshape(len(rows), *part.shape[1:]) for part in self.others])

    def __iter__(self) -> Iterator["DecoderState"]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"DecoderState({len(self)} hypotheses)"


class Decoder:
    def __init__(self, model: Predictor) -> None:
        self._model = model
        self._device = model.device
        first = model.initial_state(1)
        is_classic = isinstance(model, LanguageModel) and model.architecture.is_classic
        self._widths = [part.shape[1] for part in first] if is_classic else []
        self._form = _form_of(self._packed(first, 1))
        self._weights = list(model.parameters())
        self._fused: FusedDecoder | None = None
        self._packed_versions: list[int] = []

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles only the model, because the fused decoder holds memory addresses that a copy could not use."""
        return Decoder, (self._model,)

    def _present_fused(self) -> FusedDecoder | None:
        """Returns the fused decoder, or None if it does not suit the model. Repacks it if a weight was written to."""
        versions = [weight._version for weight in self._weights]
        if versions != self._packed_versions:
            model = self._model
            self._fused = (
                FusedDecoder(model) if isinstance(model, LanguageModel) and FusedDecoder.suits(model) else None
            )
            self._packed_versions = versions
        return self._fused

    def start(self, count: int) -> tuple[Tensor, DecoderState]:
        log_probs, state = self.step([EOS_ID], self._packed(self._model.initial_state(1), 1))
        return log_probs.repeat(count, 1), state[[0] * count]

    def step(self, ids: Ids, state: DecoderState) -> tuple[Tensor, DecoderState]:
        words = self._checked_ids(ids)
        self._check_state(state, len(words))
        if not words:
            return state.rows.new_empty(0, self._model.vocab_size), state
        fused = self._present_fused()
        if fused is None:
            return self._step_with_layers(words, state)
        log_probs, rows = fused.step(words, state.rows)
        return log_probs, DecoderState(rows)

    def _checked_ids(self, ids: Ids) -> list[int]:
        try:
            words = [operator.index(word) for word in (ids.tolist() if isinstance(ids, Tensor | np.ndarray) else ids)]
        except TypeError:
            raise ArgumentError(
                "step: ids must be whole numbers in one dimension; give one for each hypothesis"
            ) from None
        size = self._model.vocab_size
        if words and (min(words) < 0 or max(words) >= size):
            wrong = next(word for word in words if not 0 <= word < size)
            raise ArgumentError(f"step: there is no id {wrong}; use 0 to {size - 1}, as `ids` gives them")
        return words

    def _check_state(self, state: DecoderState, count: int) -> None:
        cure = "use one from this model's `start` or `step`"
        if not isinstance(state, DecoderState):
            raise ArgumentError(f"step: the state is a {type(state).__name__}; {cure}")
        if _form_of(state) != self._form:
            raise ArgumentError(f"step: the state does not have this model's shape or device; {cure}")
        if len(state) != count:
            raise ArgumentError(
                f"step: there are {count} ids and the state has {len(state)} hypotheses; "
                "give one id for each, or index the state, as in state[[0, 0, 2]]"
            )

    def _packed(self, state: State, count: int) -> DecoderState:
        if self._widths:
            return DecoderState(torch.cat(state, dim=1))
        return DecoderState(torch.zeros(count, 1, device=self._device), state)

    @torch.no_grad()
    def _step_with_layers(self, ids: list[int], state: DecoderState) -> tuple[Tensor, DecoderState]:
        before = list(state.rows.split(self._widths, dim=1)) if self._widths else state.others
        features = self._model(torch.tensor([ids], device=self._device), before)
        log_probs, after = self._model.log_probabilities(features)
        return log_probs[0], self._packed(carried(after, before), len(ids))


def _form_of(state: DecoderState) -> list[object]:
    return [(part.shape[1:], part.dtype, part.device) for part in (state.rows, *state.others)]
