"""The settings of a model: its shape, and what is dropped in training."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from annotated_types import Predicate
from pydantic import StrictBool

from lm.rnn.backends import check_support
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import AnyCell
from lm.rnn.naming import is_import_path, known_cell
from lm.system.errors import UserError
from lm.system.fields import Count, Rate, Share, setting


def _names_a_cell(name: str) -> bool:
    return name in BUILT_IN or is_import_path(name)


CellName = Annotated[
    str, Predicate(_names_a_cell), f"one of {', '.join(BUILT_IN)}, or an import path such as mycells.NAME"
]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings that decide what a set of weights computes."""

    cell: CellName = setting(
        "a built-in cell such as `gru`, or your own, as in `mycells.NAME`", default="lstm", fixed=True
    )
    cell_equations: dict[str, Any] | None = field(default=None, hash=False)  # those of a user's `define_cell`
    hidden_size: Count = setting("the width of each layer", fixed=True)
    embedding_size: Count | None = setting(
        "the width of the embedding; by default `hidden_size`", default=None, fixed=True
    )
    num_layers: Count = setting("the number of layers", fixed=True)
    tied: StrictBool = setting("the head uses the embedding's matrix", default=False, fixed=True)
    projection: StrictBool = setting(
        "a linear map to the embedding's width; without it, tying narrows the last layer", default=False, fixed=True
    )
    shortcut: StrictBool = setting(
        "adds a linear map of the present word's embedding to the head's input", default=False, fixed=True
    )
    zoneout_h: Share = setting("the chance that a unit of h keeps its last value", default=0.0)
    zoneout_c: Share = setting("the same for every state after h", default=0.0)

    @cached_property
    def resolved_cell(self) -> AnyCell:
        return known_cell(self.cell, self.cell_equations)

    @property
    def needs_users_code(self) -> bool:
        """Whether loading the model needs the user's code: true for a user's one-step module.

        A one-step module cannot be saved as data.
        """
        return self.cell not in BUILT_IN and self.cell_equations is None

    @property
    def input_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def head_width(self) -> int:
        return self.input_width if self.tied or self.projection else self.hidden_size

    @property
    def last_width(self) -> int:
        return self.hidden_size if self.projection else self.head_width

    @property
    def has_recurrent_matrix(self) -> bool:
        return self.resolved_cell.has_recurrent_matrix(self.input_width, self.hidden_size)

    @property
    def has_zoneout(self) -> bool:
        return bool(self.zoneout_h or self.zoneout_c)

    def body_weights(self) -> int:
        """Counts the weights in the matrices between the embedding and the head."""
        total = 0
        inputs = self.input_width
        if self.num_layers > 1:
            total += self.resolved_cell.matrix_weights(inputs, self.hidden_size)
            total += (self.num_layers - 2) * self.resolved_cell.matrix_weights(self.hidden_size, self.hidden_size)
            inputs = self.hidden_size
        total += self.resolved_cell.matrix_weights(inputs, self.last_width)
        if self.projection:
            total += self.hidden_size * self.head_width
        if self.shortcut:
            total += self.input_width * self.head_width
        return total

    def weights(self, vocab_size: int) -> int:
        embedding = vocab_size * self.input_width
        head = 0 if self.tied else vocab_size * self.head_width
        return embedding + self.body_weights() + head

    def training_flops(self, output_words: int) -> int:
        """Returns the floating-point operations of the matrix products for one token, forward and backward."""
        return 6 * (self.body_weights() + output_words * self.head_width)

    def check(self, backend: str) -> None:
        cell = self.resolved_cell
        if cell.states == 1 and self.zoneout_c:
            raise UserError(f"{self.cell} has no c, so model.zoneout_c must be 0; use model.zoneout_h")
        try:
            check_support(backend, cell, self.has_zoneout)
        except ValueError as error:
            raise UserError(str(error)) from None


@dataclass(frozen=True, kw_only=True)
class Dropout:
    """The dropout settings, which apply only in training."""

    dropout: Rate = setting("the rate on the embedding, between the layers and after the last", default=0.0)
    input_dropout: Rate | None = setting("the rate on the embedding; by default `dropout`", default=None)
    hidden_dropout: Rate | None = setting("the rate between the layers; by default `dropout`", default=None)
    output_dropout: Rate | None = setting("the rate after the last layer; by default `dropout`", default=None)
    locked_dropout: StrictBool = setting("draw one mask for a whole window", default=False)
    word_dropout: Rate = setting("drops whole words from the embedding", default=0.0)
    weight_drop: Rate = setting("dropout on the recurrent matrices", default=0.0)

    def rate(self, place: str) -> float:
        own = getattr(self, f"{place}_dropout")
        return self.dropout if own is None else float(own)
