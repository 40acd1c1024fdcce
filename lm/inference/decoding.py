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
from lm.system.errors import ArgumentError

Ids = Sequence[int] | Tensor | np.ndarray


class DecoderState:
    """Holds the recurrent state of each hypothesis.

    `state[[0, 0, 2]]` picks rows as a tensor's index does. A step returns a new state and leaves this one unchanged.
    """

    def __init__(self, rows: Tensor) -> None:
        self.rows = rows  # [hypotheses, all widths]: layer after layer, each with its states side by side

    def __len__(self) -> int:
        return self.rows.shape[0]

    def __getitem__(self, index: int | slice | Ids) -> "DecoderState":
        try:
            rows = self.rows[index, :]
        except (IndexError, TypeError, RuntimeError, ValueError):
            raise ArgumentError(
                f"a state of {len(self)} hypotheses has no rows {index}; "
                f"give numbers from 0 to {len(self) - 1} in a list"
            ) from None
        return DecoderState(torch.atleast_2d(rows))

    def __iter__(self) -> Iterator["DecoderState"]:
        return map(DecoderState, self.rows.split(1))

    def __repr__(self) -> str:
        return f"DecoderState({len(self)} hypotheses)"


class Decoder:
    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._device = model.device
        self._states = model.architecture.resolved_cell.states
        self._widths = [stack.hidden_size for stack in model.stacks for _ in range(stack.num_layers)]
        self._width = self._states * sum(self._widths)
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
            self._fused = FusedDecoder(self._model) if FusedDecoder.suits(self._model) else None
            self._packed_versions = versions
        return self._fused

    def start(self, count: int) -> tuple[Tensor, DecoderState]:
        zeros = torch.zeros(1, self._width, dtype=torch.float32, device=self._device)
        log_probs, state = self.step([EOS_ID], DecoderState(zeros))
        return log_probs.repeat(count, 1), DecoderState(state.rows.repeat(count, 1))

    def step(self, ids: Ids, state: DecoderState) -> tuple[Tensor, DecoderState]:
        words = self._checked_ids(ids)
        self._check_state(state, len(words))
        if not words:
            return state.rows.new_empty(0, self._model.vocab_size), state
        fused = self._present_fused()
        step = self._step_with_layers if fused is None else fused.step
        log_probs, rows = step(words, state.rows)
        return log_probs, DecoderState(rows)

    def hidden_states(self, ids: list[int]) -> list[Tensor]:
        _, state = self.start(1)
        history = state.rows.new_empty(len(ids), self._width)
        for place, word in enumerate(ids):
            _, state = self.step([word], state)
            history[place] = state.rows[0]
        return [layer[:, 0].contiguous() for layer in self._by_layer(history)]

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
        rows = state.rows
        if rows.shape[1:] != (self._width,) or rows.dtype != torch.float32 or rows.device != self._device:
            raise ArgumentError(f"step: the state does not have this model's shape or device; {cure}")
        if len(state) != count:
            raise ArgumentError(
                f"step: there are {count} ids and the state has {len(state)} hypotheses; "
                "give one id for each, or index the state, as in state[[0, 0, 2]]"
            )

    def _by_layer(self, rows: Tensor) -> list[Tensor]:
        """Splits the rows of a state into one tensor [hypotheses, states, width] for each layer."""
        layers = rows.split([self._states * width for width in self._widths], dim=1)
        return [layer.unflatten(1, (self._states, -1)) for layer in layers]

    @torch.no_grad()
    def _step_with_layers(self, ids: list[int], rows: Tensor) -> tuple[Tensor, Tensor]:
        layers = iter(self._by_layer(rows))
        state: State = []
        for stack in self._model.stacks:
            own = torch.stack([next(layers) for _ in range(stack.num_layers)])  # [layers, hypotheses, states, width]
            state += [part.contiguous() for part in own.unbind(2)]
        features = self._model(torch.tensor([ids], device=self._device), state)
        return self._model.log_probabilities(features.head_input[0]), as_rows(features.state, self._states)


def as_rows(state: State, states_per_layer: int) -> Tensor:
    """Converts a model's state to the layout of `DecoderState.rows`: [hypotheses, all widths]."""
    layers: list[Tensor] = []
    for first in range(0, len(state), states_per_layer):
        layers += torch.cat(state[first : first + states_per_layer], dim=2).unbind(0)
    return torch.cat(layers, dim=1)
