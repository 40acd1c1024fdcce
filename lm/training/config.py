"""A run's configuration, typed and checked before any work. conf/config.yaml explains each key."""

from dataclasses import dataclass
from typing import Any, Literal

from lm.data.config import DataConfig
from lm.model import Architecture, Dropout
from lm.runs.model_folder import BackendName
from lm.system.errors import UserError
from lm.system.schema import Count, Natural, NonNegative, Positive, Rate, Share


@dataclass(frozen=True, kw_only=True)
class Recipe(Architecture, Dropout):
    """The `model` section: an architecture and how it is trained."""

    name: str
    bidirectional: bool
    recurrent_bias: bool
    init_range: Positive | None
    embedding_std: Positive | None
    unigram_bias: bool
    batch_size: Count
    bptt: Count
    vary_bptt: bool
    epochs: Count
    loss: Literal["mean", "sum_over_time"]
    sampled_words: Natural
    activation_penalty: NonNegative
    temporal_penalty: NonNegative
    optimizer: Literal["sgd", "adamw"]
    lr: NonNegative
    clip: Positive | None
    weight_decay: NonNegative
    decay_biases: bool = True
    beta1: Rate
    beta2: Rate
    schedule: Literal["constant", "step", "plateau", "linear", "cosine"]
    warmup_steps: Natural
    flat_epochs: Natural
    decay: Share
    patience: Natural
    average: Literal["none", "triggered", "exponential"]
    average_decay: Rate
    keep: Literal["last", "best"]

    def output_words(self, vocab_size: int) -> int:
        """How many words the training loss compares each target with."""
        return min(self.sampled_words or vocab_size, vocab_size)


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

    def __post_init__(self) -> None:
        self.model.check(self.backend)
        if self.model.bidirectional:
            raise UserError(
                "a bidirectional language model would see the words it predicts; use model.bidirectional=false"
            )
