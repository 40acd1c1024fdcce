"""The settings of a model: its shape, and what is dropped in training."""

import itertools
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal

from annotated_types import Predicate
from pydantic import Field, StrictBool

from lm.model import heads, layers
from lm.model.layers import RECURRENT
from lm.rnn.backends import check_support
from lm.rnn.cells import BUILT_IN
from lm.rnn.definition import AnyCell
from lm.rnn.naming import is_import_path, known_cell
from lm.system.errors import UserError
from lm.system.fields import Count, Natural, NonNegative, Rate, Share, setting


def _one_of(built_in: Collection[str], example: str) -> tuple[Predicate, str]:
    """Returns the check and the description of a name that is built in, or else an import path."""
    check = Predicate(lambda name: name in built_in or is_import_path(name))
    return check, f"one of {', '.join(built_in)}, or an import path such as {example}"


CellName = Annotated[str, *_one_of(BUILT_IN, "mycells.NAME")]
LayerName = Annotated[str, *_one_of([RECURRENT, *layers.BUILT_IN], "mylayers.NAME")]
LayerNames = Annotated[list[LayerName], Field(min_length=1), "a list of those"]
HeadName = Annotated[str, *_one_of(heads.BUILT_IN, "myheads.NAME")]
Depth = Annotated[Count, Field(le=1000), "a whole number from 1 to 1000"]


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The settings that decide what a set of weights computes."""

    layer: LayerName | LayerNames = setting(
        "`recurrent`, `attention`, `gated_deltanet`, `mamba2`, `gla`, an import path, or a list that is repeated",
        default=RECURRENT,
        fixed=True,
    )
    layer_args: dict[str, Any] = setting(
        "arguments for the layers, as in `model.layer_args.heads=8`", default_factory=dict, fixed=True
    )
    block: Literal["plain", "prenorm", "none"] = setting(
        "`plain`, `prenorm` (residual blocks) or `none`; `mlp`, `conv` or a layer other than `recurrent` turns "
        "`plain` into `prenorm`",
        default="plain",
        fixed=True,
    )
    mlp: NonNegative = setting("each block's MLP, as a multiple of the embedding's width", default=0.0, fixed=True)
    mlp_kind: Literal["gelu", "swiglu"] = setting(
        "the kind of that MLP: `gelu` or `swiglu`", default="gelu", fixed=True
    )
    norm: Literal["layer", "rms"] = setting("the blocks' norm: `layer` or `rms`", default="layer", fixed=True)
    conv: Natural = setting("the width of a causal convolution before each block's layer", default=0, fixed=True)
    head: HeadName = setting("`softmax`, `pointer` or an import path", default="softmax", fixed=True)
    head_args: dict[str, Any] = setting(
        "arguments for the head, as in `model.head_args.window=100`", default_factory=dict, fixed=True
    )
    cell: CellName = setting(
        "a built-in cell such as `gru`, or your own, as in `mycells.NAME`", default="lstm", fixed=True
    )
    cell_equations: dict[str, Any] | None = field(default=None, hash=False)  # those of a user's `define_cell`
    hidden_size: Count = setting("the width of each recurrent layer", fixed=True)
    embedding_size: Count | None = setting(
        "the width of the embedding, and of the blocks; by default `hidden_size`", default=None, fixed=True
    )
    num_layers: Depth = setting("the number of layers", fixed=True)
    tied: StrictBool = setting("the head uses the embedding's matrix", default=False, fixed=True)
    projection: StrictBool = setting(
        "a linear map to the embedding's width; without it, tying narrows the last layer", default=False, fixed=True
    )
    shortcut: StrictBool = setting(
        "adds a linear map of the present word's embedding to the head's input", default=False, fixed=True
    )
    zoneout_h: Share = setting("the chance that a unit of h keeps its last value", default=0.0)
    zoneout_c: Share = setting("the same for every state after h", default=0.0)

    def __post_init__(self) -> None:
        """Settles the keys that others imply, so that a run saves what it really has."""
        if isinstance(self.layer, list):
            object.__setattr__(self, "num_layers", max(self.num_layers, len(self.layer)))
        if self.block == "none":
            object.__setattr__(self, "mlp", 0.0)
            object.__setattr__(self, "conv", 0)
        elif self.mlp or self.conv or set(self.layer_names) != {RECURRENT}:
            object.__setattr__(self, "block", "prenorm")

    @property
    def layer_names(self) -> list[str]:
        """The name of each layer in turn."""
        pattern = self.layer if isinstance(self.layer, list) else [self.layer]
        return list(itertools.islice(itertools.cycle(pattern), self.num_layers))

    @property
    def has_blocks(self) -> bool:
        return self.block != "plain"

    @property
    def has_cell(self) -> bool:
        return RECURRENT in self.layer_names

    @property
    def width_key(self) -> str:
        """The name of the setting that makes the network wider."""
        return "hidden_size" if self.has_cell else "embedding_size"

    @property
    def is_classic(self) -> bool:
        """Whether it is plain recurrent layers under a bare softmax: the shape that the fastest paths suit."""
        return not self.has_blocks and self.head == "softmax" and self.head_args.get("temperature", 1) == 1

    @cached_property
    def own_parts(self) -> list[str]:
        """The import paths of the user's own layers and head."""
        return list(filter(is_import_path, dict.fromkeys([*self.layer_names, self.head])))

    @property
    def imported_paths(self) -> list[str]:
        """The import paths without which a saved model cannot run: `own_parts`, and a one-step module."""
        return [*self.own_parts, self.cell] if self.has_cell and self.has_module_cell else self.own_parts

    @cached_property
    def resolved_cell(self) -> AnyCell:
        return known_cell(self.cell, self.cell_equations)

    @property
    def has_module_cell(self) -> bool:
        """Whether the cell is a user's one-step module, which cannot be saved as data."""
        return self.cell not in BUILT_IN and self.cell_equations is None

    @property
    def input_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def head_width(self) -> int:
        return self.input_width if self.tied or self.projection or self.has_blocks else self.hidden_size

    @property
    def last_width(self) -> int:
        return self.hidden_size if self.projection and not self.has_blocks else self.head_width

    @property
    def has_recurrent_matrix(self) -> bool:
        return self.resolved_cell.has_recurrent_matrix(self.input_width, self.hidden_size)

    @property
    def has_zoneout(self) -> bool:
        return bool(self.zoneout_h or self.zoneout_c)

    def check(self, backend: str) -> None:
        if not self.has_cell:
            return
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
    hidden_dropout: Rate | None = setting(
        "the rate between the layers, or on what a block adds; by default `dropout`", default=None
    )
    output_dropout: Rate | None = setting("the rate after the last layer; by default `dropout`", default=None)
    locked_dropout: StrictBool = setting("draw one mask for a whole window", default=False)
    word_dropout: Rate = setting("drops whole words from the embedding", default=0.0)
    weight_drop: Rate = setting("dropout on the recurrent matrices", default=0.0)

    def rate(self, place: str) -> float:
        own = getattr(self, f"{place}_dropout")
        return self.dropout if own is None else float(own)
