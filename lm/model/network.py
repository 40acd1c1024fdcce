"""The language model: an embedding, recurrent layers and an output head."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from lm.model.architecture import Architecture, Dropout
from lm.ops.head import cross_entropy, token_losses
from lm.ops.linear import linear
from lm.ops.rows import embed
from lm.ops.sampling import Candidates
from lm.rnn.layers import Layers, layers_of
from lm.rnn.masks import Masks, drop_weights

# The cell's states, h first, of each stack of layers: [layers, batch, width] each.
State = list[Tensor]


class Features(NamedTuple):
    head_input: Tensor  # [steps, batch, head width]
    raw: Tensor  # the last layer's output
    dropped: Tensor  # the same after dropout
    state: State


class Matrix(nn.Module):
    """Holds a weight and an optional bias, named as in `nn.Linear`. `lm.ops` does the multiplying."""

    def __init__(self, weight: nn.Parameter, bias: bool = False) -> None:
        super().__init__()
        self.weight = weight
        if bias:
            self.bias = nn.Parameter(torch.zeros(len(weight)))


def _uniform(rows: int, columns: int, bound: float) -> nn.Parameter:
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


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

        input_width = architecture.input_width
        hidden_size = architecture.hidden_size
        last_width = architecture.last_width
        head_width = architecture.head_width
        num_layers = architecture.num_layers

        self.embedding = Matrix(_uniform(vocab_size, input_width, 0.1))
        # Tying without a projection gives the last layer the embedding's width, and its own stack.
        if num_layers == 1 or last_width == hidden_size:
            self.rnn = self._new_stack(input_width, last_width, num_layers)
            self.last_rnn = None
        else:
            self.rnn = self._new_stack(input_width, hidden_size, num_layers - 1)
            self.last_rnn = self._new_stack(hidden_size, last_width, 1)
        bound = hidden_size**-0.5
        self.projection = Matrix(_uniform(head_width, hidden_size, bound)) if architecture.projection else None
        self.shortcut = Matrix(_uniform(head_width, input_width, bound)) if architecture.shortcut else None
        head_weight = self.embedding.weight if architecture.tied else _uniform(vocab_size, head_width, 0.1)
        self.head = Matrix(head_weight, bias=True)
        self._built_parts = self._parts()

    def _parts(self) -> dict[str, object]:
        """Describes each module by its class, and each weight by its shape."""
        classes = {name: type(module).__qualname__ for name, module in self.named_modules()}
        return {**classes, **{name: weight.shape for name, weight in self.named_parameters()}}

    def changed_part(self) -> str | None:
        """Names a part that has been added, removed or replaced, so that `architecture` no longer describes it."""
        parts = self._parts()
        changed = (name for name in self._built_parts | parts if self._built_parts.get(name) != parts.get(name))
        return next(changed, None)

    def _new_stack(self, input_size: int, hidden_size: int, num_layers: int) -> Layers:
        return layers_of(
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

    @property
    def stacks(self) -> list[Layers]:
        return [self.rnn] if self.last_rnn is None else [self.rnn, self.last_rnn]

    @property
    def device(self) -> torch.device:
        return self.embedding.weight.device

    def use_masks(self, masks: Masks) -> None:
        self.masks = masks
        for stack in self.stacks:
            stack.masks = masks

    def initial_state(self, batch: int) -> State:
        zeros = self.embedding.weight.new_zeros
        return [zeros(stack.num_layers, batch, width) for stack in self.stacks for width in stack.state_widths]

    def layer_of(self, parameter: str) -> str:
        """Returns the layer that holds the named parameter: embedding, rnn_0, ..., projection, shortcut or head."""
        owner, _, name = parameter.partition(".")
        if owner == "rnn":
            own_name = name.partition(".")[0]  # weight_ih_l0, or cell_l0 for all of a one-step module
            return f"rnn_{own_name.rpartition('_l')[2]}"
        if owner == "last_rnn":
            return f"rnn_{self.architecture.num_layers - 1}"
        return owner

    def _drop(self, x: Tensor, place: str) -> Tensor:
        rate = self.dropout.rate(place) if self.training else 0.0
        return self.masks.dropout(x, rate, self.dropout.locked_dropout, self.fused)

    def forward(self, ids: Tensor, state: State | None = None, lengths: Tensor | None = None) -> Features:
        """Runs ids [steps, batch] through everything before the head, and returns the features and the final state."""
        state = state or self.initial_state(ids.shape[1])
        x = embed(ids, self.embedding.weight, self.sparse_gradients, shared=self.architecture.tied)
        if self.training and self.dropout.word_dropout:
            kept_words = drop_weights(x.new_ones(self.vocab_size, 1), self.dropout.word_dropout, self.fused)
            x = x * kept_words[ids]
        embedded = self._drop(x, "input")
        x = embedded
        final: State = []
        for index, stack in enumerate(self.stacks):
            if index > 0:
                x = self._drop(x, "hidden")
            parts = state[len(final) : len(final) + stack.cell.states]
            x, new_state = stack(x, stack.join_state(parts), lengths)
            final += stack.split_state(new_state)
        dropped = self._drop(x, "output")
        head_input = dropped
        if self.projection is not None:
            head_input = linear(head_input, self.projection.weight, self.fused)
        if self.shortcut is not None:
            head_input = head_input + linear(embedded, self.shortcut.weight, self.fused)
        return Features(head_input, x, dropped, final)

    def loss(
        self,
        head_input: Tensor,
        targets: Tensor,
        scale: float,
        candidates: Candidates | None = None,
        adversarial: float = 0.0,
    ) -> Tensor:
        """Returns `scale` times the summed negative log-likelihood of the targets."""
        return cross_entropy(
            head_input.flatten(0, -2),
            self.head.weight,
            self.head.bias,
            targets.flatten(),
            scale=scale,
            fused=self.fused,
            candidates=candidates,
            sparse=self.sparse_gradients,
            adversarial=adversarial,
        )

    def token_losses(self, head_input: Tensor, targets: Tensor, entropy: bool = False) -> tuple[Tensor, Tensor | None]:
        """Returns each target's negative log-probability and, if asked, each prediction's entropy, as flat tensors."""
        x = head_input.flatten(0, -2)
        return token_losses(x, self.head.weight, self.head.bias, targets.flatten(), fused=self.fused, entropy=entropy)

    def log_probabilities(self, head_input: Tensor) -> Tensor:
        """Returns the log-probability of every next word, [..., vocabulary]. Use it for a few positions at a time."""
        logits = linear(head_input, self.head.weight, self.fused) + self.head.bias
        return logits.log_softmax(-1)
