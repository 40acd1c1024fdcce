"""A wordlm model for Hugging Face's transformers.

The network itself is in the step module that is imported below, and reads one token at a time. The last id is the
padding token. The network skips it, and never predicts it.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from .step_wordlm import predict, read, start

# Releases of transformers differ in what they call the state.
_STATE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
_EMBEDDING = "w_embedding_weight"  # the embedding's name in the step module
# The padding token's log-probability. It is finite, since minus infinity times a mask's zero would give NaN.
_NEVER = -200.0
_IGNORED = -100  # the label that the loss ignores
# With label smoothing the Trainer computes the loss itself, and shifts the labels only for a class in this table.
MODEL_FOR_CAUSAL_LM_MAPPING_NAMES["wordlm"] = "WordlmForCausalLM"


class WordlmConfig(PretrainedConfig):
    model_type = "wordlm"
    keys_to_ignore_at_inference = [_STATE]  # noqa: RUF012


class WordlmState:
    """Holds what the network remembers of each row, and how many positions it has read."""

    is_compileable = False

    def __init__(self, parts: list[Tensor], length: int) -> None:
        self.parts = parts
        self.length = length

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.length

    def reorder_cache(self, rows: Tensor) -> None:
        self.parts = [part[rows.to(part.device)] for part in self.parts]


class _Reading(NamedTuple):
    result: Tensor  # [batch, positions, ...]
    is_real: Tensor  # [batch, positions]
    extras: dict[str, Any]  # the hidden states and the state, if they are wanted


class _WordlmBase(PreTrainedModel):
    config_class = WordlmConfig
    _is_stateful = True

    def __init__(self, config: WordlmConfig) -> None:
        super().__init__(config)
        self.embedding = nn.Embedding(config.vocab_size, config.embedding_size)
        for name, (shape, kind) in config.tensors.items():
            tensor = torch.zeros(shape, dtype=getattr(torch, kind))
            if name in config.learnt_tensors:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self.post_init()

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        """Initialises the tensors that have not been loaded from a checkpoint."""
        if isinstance(module, nn.Embedding):
            tensors = {_EMBEDDING: module.weight}
        else:
            tensors = {name: getattr(module, name) for name in self.config.tensors if hasattr(module, name)}
        for name, tensor in tensors.items():
            if not getattr(tensor, "_is_hf_initialized", False):
                start(name, tensor[:-1] if name == _EMBEDDING else tensor)

    def get_input_embeddings(self) -> nn.Module:
        return self.embedding

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.embedding = value  # type: ignore[assignment]

    def resize_token_embeddings(self, new_num_tokens: int | None = None, *args: Any, **kwargs: Any) -> nn.Embedding:
        if new_num_tokens not in (None, self.config.vocab_size):
            raise ValueError("a wordlm model's vocabulary is fixed; grow it in wordlm, with data.grow_vocab=true")
        return self.embedding

    def _option(self, name: str, given: dict[str, Any], default: bool = False) -> Any:
        return getattr(self.config, name, default) if given.get(name) is None else given[name]

    def _read(
        self,
        step: Callable[..., Any],
        ids: Tensor | None,
        mask: Tensor | None,
        vectors: Tensor | None,
        options: dict[str, Any],
    ) -> _Reading:
        """Runs `step` at every position. A masked or padding position leaves the state unchanged."""
        if ids is None:
            if vectors is None or self.config.head_reads_ids:
                raise ValueError("this model needs input_ids; pass them even if you also pass inputs_embeds")
            ids = vectors.new_zeros(vectors.shape[:2], dtype=torch.int64)
        vectors = (self.embedding(ids) if vectors is None else vectors).float()
        batch, positions = ids.shape
        is_word = ids < self.config.vocab_size - 1
        is_real = is_word if mask is None else is_word & mask[:, -positions:].bool()
        ids = ids * is_word

        tensors = self.config.tensors
        weights = {name: getattr(self, name).to(getattr(torch, kind)) for name, (_, kind) in tensors.items()}
        weights[_EMBEDDING] = self.embedding.weight[:-1].float()
        past = options.get("cache") or options.get("past_key_values")
        if past is None:
            past = WordlmState([vectors.new_zeros(batch, width) for width in self.config.state_widths], 0)
        parts = past.parts
        results = []
        layers = []
        wants_layers = self._option("output_hidden_states", options)
        has_autocast = torch.amp.is_autocast_available(ids.device.type)
        with torch.autocast(ids.device.type, enabled=False) if has_autocast else nullcontext():  # the state holds ids
            for token, vector, moves in zip(ids.T, vectors.unbind(1), is_real.T, strict=True):
                result, outputs, after = step(weights, token, vector, [part.clone() for part in parts])
                parts = [torch.where(moves[:, None], new, old) for new, old in zip(after, parts, strict=True)]
                results.append(result)
                layers.append(outputs if wants_layers else [])

        extras: dict[str, Any] = {}
        if wants_layers:
            extras["hidden_states"] = (vectors, *(torch.stack(each, dim=1) for each in zip(*layers, strict=True)))
        if self._option("use_cache", options, default=True):
            extras[_STATE] = WordlmState(parts, past.length + positions)
        return _Reading(torch.stack(results, dim=1), is_real, extras)

    def _as_asked(self, output: Any, options: dict[str, Any]) -> Any:
        return output.to_tuple() if self._option("return_dict", options, default=True) is False else output


class WordlmModel(_WordlmBase):
    """Gives the head's input as `last_hidden_state`."""

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        reading = self._read(read, input_ids, attention_mask, inputs_embeds, kwargs)
        return self._as_asked(BaseModelOutputWithPast(last_hidden_state=reading.result, **reading.extras), kwargs)


class WordlmForCausalLM(_WordlmBase, GenerationMixin):
    """Gives log-probabilities as `logits`."""

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        reading = self._read(predict, input_ids, attention_mask, inputs_embeds, kwargs)
        logits = nn.functional.pad(reading.result, (0, 1), value=_NEVER)
        loss = None
        if labels is not None:
            follows_a_word = nn.functional.pad(reading.is_real, (1, -1), value=False)
            labels = labels.where(follows_a_word & (labels < self.config.vocab_size - 1), _IGNORED)
            loss = self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        return self._as_asked(CausalLMOutputWithPast(loss=loss, logits=logits, **reading.extras), kwargs)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: WordlmState | None = None,
        past_key_values: WordlmState | None = None,
        **kwargs: Any,
    ) -> dict[str, Any]:
        """Passes on only the tokens that the state has yet to read."""
        state = cache or past_key_values
        unread = input_ids if state is None else input_ids[:, state.length :]
        options = {name: kwargs.get(name) for name in ("output_hidden_states", "use_cache")}
        return {"input_ids": unread, "attention_mask": attention_mask, _STATE: state, **options}
