"""A wordlm model for Hugging Face's transformers. Its network is in step_wordlm.py, and reads one token at a time."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from .step_wordlm import predict, read

# Releases of transformers differ in what they call the state.
_STATE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"


class WordlmConfig(PretrainedConfig):
    model_type = "wordlm"


class WordlmState:
    """Holds what the network remembers of each row, and how many positions it has read."""

    def __init__(self, parts: list[Tensor], length: int) -> None:
        self.parts = parts
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.parts = [part[rows.to(part.device)] for part in self.parts]


def _state_in(arguments: dict[str, Any]) -> WordlmState | None:
    return arguments.get("cache") or arguments.get("past_key_values")


class _WordlmBase(PreTrainedModel):
    config_class = WordlmConfig
    _is_stateful = True

    def __init__(self, config: WordlmConfig) -> None:
        super().__init__(config)
        for name, (shape, kind) in config.tensors.items():
            tensor = torch.empty(shape, dtype=getattr(torch, kind))
            if tensor.is_floating_point():
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self.post_init()

    def _init_weights(self, module: nn.Module) -> None:
        """Leaves the weights to be loaded."""

    def _run(
        self, step: Callable[..., Any], ids: Tensor, mask: Tensor | None, past: WordlmState | None
    ) -> tuple[Tensor, WordlmState]:
        """Returns the step's results [batch, positions, ...] and the state. A masked position leaves it as it is."""
        batch, positions = ids.shape
        weights = {
            name: getattr(self, name).to(getattr(torch, kind)) for name, (_, kind) in self.config.tensors.items()
        }
        if past is None:
            past = WordlmState([torch.zeros(batch, width, device=ids.device) for width in self.config.state_widths], 0)
        is_real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask[:, -positions:].bool()
        parts = past.parts
        results = []
        has_autocast = torch.amp.is_autocast_available(ids.device.type)
        with torch.autocast(ids.device.type, enabled=False) if has_autocast else nullcontext():  # the state holds ids
            for token, moves in zip(ids.T, is_real.T, strict=True):
                result, after = step(weights, token, [part.clone() for part in parts])
                parts = [torch.where(moves[:, None], new, old) for new, old in zip(after, parts, strict=True)]
                results.append(result)
        return torch.stack(results, dim=1), WordlmState(parts, past.length + positions)


class WordlmModel(_WordlmBase):
    """Gives the head's input as `last_hidden_state`."""

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> BaseModelOutputWithPast:
        hidden, state = self._run(read, input_ids, attention_mask, _state_in(others))
        each_layer = (hidden,) if output_hidden_states else None
        return BaseModelOutputWithPast(last_hidden_state=hidden, hidden_states=each_layer, **{_STATE: state})


class WordlmForCausalLM(_WordlmBase, GenerationMixin):
    """Gives log-probabilities as `logits`."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        **others: Any,
    ) -> CausalLMOutputWithPast:
        logits, state = self._run(predict, input_ids, attention_mask, _state_in(others))
        loss = None
        if labels is not None:
            loss = nn.functional.nll_loss(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        hidden = self._run(read, input_ids, attention_mask, _state_in(others))[:1] if output_hidden_states else None
        return CausalLMOutputWithPast(loss=loss, logits=logits, hidden_states=hidden, **{_STATE: state})

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        **others: Any,
    ) -> dict[str, Any]:
        """Passes on only the tokens that the state has yet to read."""
        state = _state_in(others)
        unread = input_ids if state is None else input_ids[:, state.length :]
        return {"input_ids": unread, "attention_mask": attention_mask, _STATE: state}
