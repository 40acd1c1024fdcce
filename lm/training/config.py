"""A run's configuration, typed and checked before any work. conf/config.yaml explains each key.

The `model` section is flat. Each part of training takes only the class of settings that concerns it.
"""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from lm.data.config import DataConfig
from lm.model import Architecture, Dropout
from lm.ops.update import OPTIMIZERS
from lm.runs.model_folder import BackendName
from lm.runs.settings import for_tables
from lm.system.errors import UserError
from lm.system.schema import Count, Finite, Limit, Natural, NonNegative, Positive, Rate, Share


def _names_an_optimizer(name: str) -> bool:
    return name in OPTIMIZERS or re.fullmatch(r"\w+(\.\w+)+", name) is not None


OptimizerName = Annotated[
    str, Limit(f"{', '.join(OPTIMIZERS)} or a class path such as torch.optim.RMSprop", _names_an_optimizer)
]


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    batch_size: Count
    bptt: Count
    vary_bptt: bool
    rotate: bool = False


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    loss: Literal["mean", "sum_over_time"]
    sampled_words: Natural
    activation_penalty: NonNegative
    temporal_penalty: NonNegative
    adversarial: Share = 0.0

    def output_words(self, vocab_size: int) -> int:
        """How many words the training loss compares each target with."""
        return min(self.sampled_words or vocab_size, vocab_size)


@dataclass(frozen=True, kw_only=True)
class AverageSettings:
    average: Literal["none", "triggered", "exponential"]
    average_decay: Rate


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(AverageSettings):
    optimizer: OptimizerName
    optimizer_args: dict[str, Any] = field(default_factory=dict, hash=False)
    lr: NonNegative
    clip: Positive | None
    weight_decay: NonNegative
    decay_biases: bool = True
    beta1: Rate
    beta2: Rate


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(AverageSettings):
    """How the rate changes, and when averaging starts."""

    lr: NonNegative
    epochs: Count
    schedule: Literal["constant", "step", "plateau", "linear", "cosine"]
    warmup_steps: Natural
    flat_epochs: Natural
    decay: Share
    patience: Natural


@dataclass(frozen=True, kw_only=True)
class Recipe(ScheduleSettings, OptimizerSettings, LossSettings, BatchSettings, Dropout, Architecture):
    """The `model` section: an architecture and how it is trained."""

    name: str
    bidirectional: bool
    recurrent_bias: bool
    init_range: Positive | None
    embedding_std: Positive | None
    unigram_bias: bool
    forget_bias: Finite = 0.0
    keep: Literal["last", "best"]


@dataclass(frozen=True, kw_only=True)
class Config:
    backend: BackendName
    seed: int
    resume: str | None
    init_from: str | None
    threads: Count | None
    tf32: bool
    cuda_graph: bool
    checkpoint_minutes: Positive
    model: Recipe
    data: DataConfig
    trainer: dict[str, Any]
    callbacks: dict[str, Any]
    logger: dict[str, Any] = field(default_factory=dict)
    minutes: Annotated[float, Limit("a finite number above 0", lambda x: 0 < x < math.inf)] | None = None

    def __post_init__(self) -> None:
        self.model.check(self.backend)
        if self.model.bidirectional:
            raise UserError(
                "a bidirectional language model would see the words it predicts; use model.bidirectional=false"
            )

    @property
    def generator_seed(self) -> int:
        """Any integer is a seed, but generators take 64 bits."""
        return self.seed % 2**64

    def hyperparameters(self) -> dict[str, Any]:
        """What decides the result in any Trainer, by dotted key."""
        settings = dataclasses.asdict(self)
        return for_tables({key: settings[key] for key in ("backend", "seed", "model", "data")})
