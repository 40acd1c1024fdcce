"""The settings of a model: its shape, and what is dropped in training."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any

from lm.rnn.backends import check_support
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import AnyCell
from lm.rnn.naming import is_import_path, known_cell
from lm.system.errors import UserError
from lm.system.schema import Count, Limit, Rate, Share


def _names_a_cell(name: str) -> bool:
    return name in BUILT_IN or is_import_path(name)


CellName = Annotated[str, Limit(f"one of {', '.join(BUILT_IN)}, or an import path such as mycells.NAME", _names_a_cell)]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """All that decides what a set of weights computes. conf/config.yaml explains the fields."""

    cell: CellName = "lstm"
    cell_equations: dict[str, Any] | None = field(default=None, hash=False)  # those of a user's `define_cell`
    hidden_size: Count
    embedding_size: Count | None = None
    num_layers: Count
    tied: bool = False
    projection: bool = False
    shortcut: bool = False
    zoneout_h: Share = 0.0
    zoneout_c: Share = 0.0

    @cached_property
    def resolved_cell(self) -> AnyCell:
        return known_cell(self.cell, self.cell_equations)

    @property
    def needs_users_code(self) -> bool:
        """A one-step module cannot be saved as data."""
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
        """Weights in the matrices between the embedding and the head."""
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
        """Matrix work for one token, forward and backward."""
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
