"""The language model: an embedding, a list of layers and a head."""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.model import parts, predicting
from lm.model.architecture import Architecture, Dropout
from lm.model.blocks import BareBlock, Block, new_norm
from lm.model.layers import RECURRENT, LayerState
from lm.model.layers.recurrent import RecurrentLayer, Stack
from lm.model.matrices import Embedding, Linear
from lm.model.predicting import LONGEST_PIECE, HeadInput
from lm.ops.rows import embed
from lm.ops.sampling import Candidates
from lm.rnn.masks import Masks, drop_weights

# Every layer's state in turn, and then the head's. Each part is [batch, ...].
State = list[Tensor]


class Features(NamedTuple):
    """Holds what the layers make of a window. The network's methods that take it return the state after the head."""

    head_input: Tensor  # [steps, batch, head width]
    raw: Tensor  # the last layer's output
    dropped: Tensor  # the same after dropout
    state: State  # the layers' after the window; the head's, if it has one, is still that before it
    words: Tensor


class LanguageModel(nn.Module):
    def __init__(
        self, architecture: Architecture, vocab_size: int, backend: str = "fused", dropout: Dropout | None = None
    ) -> None:
        super().__init__()
        architecture.check(backend)
        self.architecture = architecture
        self.dropout = dropout or Dropout()
        self.vocab_size = vocab_size
        self.backend = backend
        self.fused = backend == "fused"
        self.sparse_gradients = False  # only `lm.training`'s optimizer takes them
        self.masks = Masks()

        self.embedding = Embedding(vocab_size, architecture.input_width)
        if architecture.has_blocks:
            self._add_blocks()
        else:
            self._add_stacks()
        width = architecture.head_width
        bound = architecture.last_width**-0.5 if architecture.has_blocks else architecture.hidden_size**-0.5
        self.projection = Linear(architecture.last_width, width, backend, bound) if architecture.projection else None
        self.shortcut = Linear(architecture.input_width, width, backend, bound) if architecture.shortcut else None
        shared = self.embedding if architecture.tied else None
        self.head = parts.build(
            architecture.head, (width, vocab_size), architecture.head_args, embedding=shared, backend=backend
        )
        self._state_sizes = [len(layer.initial_state(1)) for layer in self.layers]  # type: ignore[operator]
        self._built_parts = self._parts()

    # Building

    def _add_stacks(self) -> None:
        """Adds plain recurrent layers. Tying without a projection narrows the last one, which then stands alone."""
        shape = self.architecture
        if shape.num_layers == 1 or shape.last_width == shape.hidden_size:
            self.rnn = self._new_stack(shape.input_width, shape.last_width, shape.num_layers)
            self.last_rnn = None
        else:
            self.rnn = self._new_stack(shape.input_width, shape.hidden_size, shape.num_layers - 1)
            self.last_rnn = self._new_stack(shape.hidden_size, shape.last_width, 1)

    def _add_blocks(self) -> None:
        shape = self.architecture
        width = shape.input_width
        self.input_norm = new_norm(shape, self.backend)
        self.blocks = nn.ModuleList()
        for name in shape.layer_names:
            layer: nn.Module
            if name == RECURRENT:
                layer = RecurrentLayer(self._new_stack(width, shape.hidden_size, 1))
            else:
                layer = parts.build_layer(name, width, shape.layer_args, self.backend)
            is_first = not self.blocks
            self.blocks.append(
                BareBlock(layer, is_first) if shape.block == "none" else Block(layer, shape, self.backend)
            )
        self.output_norm = new_norm(shape, self.backend)

    def _new_stack(self, input_size: int, hidden_size: int, num_layers: int) -> Stack:
        return Stack(
            self.architecture.resolved_cell,
            input_size,
            hidden_size,
            num_layers,
            backend=self.backend,
            zoneout_h=self.architecture.zoneout_h,
            zoneout_c=self.architecture.zoneout_c,
            dropout=self.dropout.rate("hidden"),
            locked_dropout=self.dropout.locked_dropout,
            weight_drop=self.dropout.weight_drop if self.architecture.has_recurrent_matrix else 0.0,
        )

    # Its parts

    @property
    def layers(self) -> list[nn.Module]:
        if self.architecture.has_blocks:
            return list(self.blocks)
        return [self.rnn] if self.last_rnn is None else [self.rnn, self.last_rnn]

    @property
    def stacks(self) -> list[Stack]:
        """The layers that run `model.cell`, within blocks or not."""
        return [module for module in self.modules() if isinstance(module, Stack)]

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def word_weights(self) -> list[Tensor]:
        """Returns the embedding, and those of the head's weights that have a row for each word."""
        return [
            self.embedding.weight,
            *(each for each in self.head.parameters() if each.shape[:1] == (self.vocab_size,)),
        ]

    def _parts(self) -> dict[str, object]:
        """Describes each module by its class, and each weight by its shape."""
        classes = {name: type(module) for name, module in self.named_modules()}
        return {**classes, **{name: weight.shape for name, weight in self.named_parameters()}}

    def changed_part(self) -> str | None:
        """Names a part that has been added, removed or replaced, so that `architecture` no longer describes it."""
        present = self._parts()
        changed = (name for name in self._built_parts | present if self._built_parts.get(name) != present.get(name))
        return next(changed, None)

    def layer_of(self, parameter: str) -> str:
        """Returns the layer that holds the named parameter: embedding, rnn_0 or block_0, ..., head."""
        owner, _, name = parameter.partition(".")
        own_name = name.partition(".")[0]
        if owner == "blocks":
            return f"block_{own_name}"
        if owner == "rnn":  # weight_ih_l0, or cell_l0 for all of a one-step module
            return f"rnn_{own_name.rpartition('_l')[2]}"
        if owner == "last_rnn":
            return f"rnn_{self.architecture.num_layers - 1}"
        return owner

    def use_masks(self, masks: Masks) -> None:
        self.masks = masks
        for stack in self.stacks:
            stack.masks = masks

    # The layers

    def initial_state(self, batch: int) -> State:
        holders = [*self.layers, self.head] if predicting.has_state(self.head) else self.layers
        state = [part for holder in holders for part in holder.initial_state(batch)]  # type: ignore[operator]
        return [part.detach().to(self.device) for part in state]

    def _safe_to_pass(self, state: State) -> State:
        """Copies the state if a part is the user's, since that may write to it and the caller may use it again."""
        return [part.clone() for part in state] if self.architecture.own_parts else state

    def _drop(self, place: str, x: Tensor) -> Tensor:
        rate = self.dropout.rate(place) if self.training else 0.0
        return self.masks.dropout(x, rate, self.dropout.locked_dropout, self.fused)

    def _embed(self, ids: Tensor, x: Tensor | None = None) -> Tensor:
        if x is None:
            x = embed(ids, self.embedding.weight, self.sparse_gradients, shared=self.architecture.tied)
        if self.architecture.has_blocks:
            x = self.input_norm(x)
        if self.training and self.dropout.word_dropout:
            kept_words = drop_weights(x.new_ones(self.vocab_size, 1), self.dropout.word_dropout, self.fused)
            x = x * kept_words[ids]
        return self._drop("input", x)

    def _run_layers(self, x: Tensor, state: State) -> Iterator[tuple[Tensor, LayerState]]:
        """Yields the output and the next state of each of `layers`."""
        remaining = iter(state)
        for index, (layer, size) in enumerate(zip(self.layers, self._state_sizes, strict=True)):
            own = tuple(itertools.islice(remaining, size))
            if self.architecture.has_blocks:
                x, own = self._run_block(layer, x, own)
            else:
                x, own = layer(self._drop("hidden", x) if index else x, own)
            yield x, own

    def _run_block(self, block: nn.Module, x: Tensor, state: LayerState) -> tuple[Tensor, LayerState]:
        drop = functools.partial(self._drop, "hidden")
        if self.training or len(x) <= LONGEST_PIECE:
            return block(x, state, drop)
        outputs = []
        for piece in x.split(LONGEST_PIECE):
            output, state = block(piece, state, drop)
            outputs.append(output)
        return torch.cat(outputs), state

    def forward(self, ids: Tensor, state: State | None = None, vectors: Tensor | None = None) -> Features:
        """Runs ids [steps, batch] through everything before the head. `vectors` can replace the ids' embeddings."""
        state = self._safe_to_pass(state or self.initial_state(ids.shape[1]))
        embedded = self._embed(ids, vectors)
        x = embedded
        final: State = []
        for x, own in self._run_layers(embedded, state):  # noqa: B007
            final += own
        if self.architecture.has_blocks:
            x = self.output_norm(x)
        dropped = self._drop("output", x)
        head_input = dropped
        if self.projection is not None:
            head_input = self.projection(head_input)
        if self.shortcut is not None:
            head_input = head_input + self.shortcut(embedded)
        return Features(head_input, x, dropped, final + list(state[len(final) :]), ids)

    @torch.no_grad()
    def layer_outputs(self, ids: Tensor) -> list[Tensor]:
        """Returns each layer's output [steps, batch, width] from the initial state. A block gives its stream."""
        outputs = [self._embed(ids)]
        if self.architecture.has_blocks:
            return [x for x, _ in self._run_layers(outputs[0], self.initial_state(ids.shape[1]))]
        for stack in self.stacks:
            outputs += stack.each_output(outputs[-1])
        return outputs[1:]

    # The head

    def _head_input(self, features: Features) -> HeadInput:
        state = self._safe_to_pass(features.state[sum(self._state_sizes) :])
        return HeadInput(features.head_input, features.words, tuple(state))

    def _whole_state(self, features: Features, of_head: LayerState) -> State:
        return [*features.state[: sum(self._state_sizes)], *of_head]

    def loss(
        self,
        features: Features,
        targets: Tensor,
        scale: float,
        candidates: Candidates | None = None,
        adversarial: float = 0.0,
        places: Tensor | None = None,
    ) -> tuple[Tensor, State]:
        """Returns `scale` times the summed negative log-likelihood of the targets, for training.

        `places` holds indices into the flattened targets. If it is given, only those targets count.
        """
        options = {"candidates": candidates, "adversarial": adversarial, "sparse": self.sparse_gradients}
        loss, state = predicting.total_loss(self.head, self._head_input(features), targets, scale, places, **options)
        return loss, self._whole_state(features, state)

    def token_scores(
        self, features: Features, targets: Tensor, real: Tensor | None = None, entropy: bool = False
    ) -> tuple[Tensor, State]:
        """Returns each target's loss, and if asked each prediction's entropy, as `predicting.token_scores` does."""
        given = self._head_input(features)
        scores, state = predicting.token_scores(self.head, given, targets, self.vocab_size, entropy, real)
        return scores, self._whole_state(features, state)

    def log_probabilities(self, features: Features) -> tuple[Tensor, State]:
        """Returns the log-probability of every next word, [steps, batch, vocabulary]."""
        log_probabilities, state = predicting.call(self.head, self.head, self._head_input(features))
        return log_probabilities, self._whole_state(features, state)

    def predictions(self, features: Features) -> Iterator[Tensor]:
        """Yields what `log_probabilities` returns a few steps at a time, for a window that is too long to hold."""
        for _, log_probabilities, _ in predicting.predictions(self.head, self._head_input(features), self.vocab_size):
            yield log_probabilities

    @torch.no_grad()
    def read(self, ids: Tensor, state: State | None = None) -> State:
        """Returns the state after ids [steps, batch]."""
        features: Features = self(ids, state)
        if not predicting.has_state(self.head):
            return features.state
        return self.token_scores(features, targets=ids)[1]  # any targets will do


def carried(state: State, before: State) -> State:
    """Returns the state to start the next window from: without its history, and in the types that it had `before`."""
    return [new.detach().to(old.dtype) for new, old in zip(state, before, strict=True)]
