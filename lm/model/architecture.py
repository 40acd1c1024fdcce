"""The settings of a model: its shape, and what is dropped in training."""

from dataclasses import dataclass
from typing import Literal

from lm.kernels.abi import GATES
from lm.system.errors import UserError
from lm.system.schema import Count, Rate, Share


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that decides what a set of weights computes. conf/config.yaml explains the fields."""

    cell: Literal["lstm", "gru"] = "lstm"
    hidden_size: Count
    embedding_size: Count | None = None
    num_layers: Count
    tied: bool = False
    projection: bool = False
    shortcut: bool = False
    zoneout_h: Share = 0.0
    zoneout_c: Share = 0.0

    @property
    def input_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def head_width(self) -> int:
        return self.input_width if self.tied or self.projection else self.hidden_size

    @property
    def last_width(self) -> int:
        return self.hidden_size if self.projection else self.head_width

    def body_weights(self) -> int:
        """Weights in the matrices between the embedding and the head."""
        total = 0
        inputs = self.input_width
        if self.num_layers > 1:
            total += self._layer_weights(inputs, self.hidden_size)
            total += (self.num_layers - 2) * self._layer_weights(self.hidden_size, self.hidden_size)
            inputs = self.hidden_size
        total += self._layer_weights(inputs, self.last_width)
        if self.projection:
            total += self.hidden_size * self.head_width
        if self.shortcut:
            total += self.input_width * self.head_width
        return total

    def _layer_weights(self, inputs: int, width: int) -> int:
        return GATES[self.cell] * width * (inputs + width)

    def weights(self, vocab_size: int) -> int:
        embedding = vocab_size * self.input_width
        head = 0 if self.tied else vocab_size * self.head_width
        return embedding + self.body_weights() + head

    def training_flops(self, output_words: int) -> int:
        """Matrix work for one token, forward and backward."""
        return 6 * (self.body_weights() + output_words * self.head_width)

    def check(self, backend: str) -> None:
        if self.cell == "gru" and self.zoneout_c:
            raise UserError("a GRU has no c, so model.zoneout_c must be 0; use model.zoneout_h")
        if backend == "cudnn" and (self.zoneout_h or self.zoneout_c):
            raise UserError("the cudnn backend has no zoneout; use the fused or the unrolled backend")


@dataclass(frozen=True, kw_only=True)
class Dropout:
    """What is dropped in training. conf/config.yaml explains the fields."""

    dropout: Rate = 0.0
    input_dropout: Rate | None = None
    hidden_dropout: Rate | None = None
    output_dropout: Rate | None = None
    locked_dropout: bool = False
    word_dropout: Rate = 0.0
    weight_drop: Rate = 0.0

    def rate(self, place: str) -> float:
        own = getattr(self, f"{place}_dropout")
        return self.dropout if own is None else float(own)
