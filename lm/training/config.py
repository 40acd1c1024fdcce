"""A run's configuration, typed and checked before any work.

The `model` section is flat. Each part of training takes only the class of settings that concerns it.
"""

import dataclasses
import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from annotated_types import Predicate
from pydantic import Field, StrictBool

from lm.data.config import LONGER, DataConfig
from lm.model import Architecture, Dropout
from lm.ops.update import OPTIMIZERS
from lm.rnn.naming import is_import_path
from lm.runs.model_folder import BackendName
from lm.runs.monitor import DEFAULT_TAG, Monitor, tag_of
from lm.runs.settings import Settings, for_tables, key_of, targets_in, with_defaults
from lm.system import credentials, validation
from lm.system.errors import UserError
from lm.system.fields import Count, Finite, Natural, NonNegative, Positive, Rate, Role, Share, Whole, setting
from lm.training.trainer_options import TrainerOptions


def _names_an_optimizer(name: str) -> bool:
    return name in OPTIMIZERS or re.fullmatch(r"\w+(\.\w+)+", name) is not None


def _are_in_order(cuts: list[tuple[float, float]]) -> bool:
    follow_each_other = all(at <= next_at < end for (at, end), (next_at, _) in itertools.pairwise(cuts))
    return follow_each_other and all(at < end for at, end in cuts)


Cuts = Annotated[
    list[tuple[NonNegative, Positive]], Predicate(_are_in_order), "pairs of epochs in order, as in [[1.5,3],[2,2.5]]"
]
Snapshots = Annotated[Literal["log"] | list[Annotated[int, Field(ge=1)]], "log, or counts of tokens as in [1000,50000]"]
Minutes = Annotated[Finite, Field(gt=0), "a finite number above 0"]
Abbreviated = Annotated[str, Field(pattern=r"^\d+(\.\d+)?[kKMB]$"), "one such as 2.5M"]
ImportPath = Annotated[str, Predicate(is_import_path), "an import path such as mylab.NAME"]
ScheduleName = Literal["constant", "step", "plateau", "linear", "cosine"]
OptimizerName = Annotated[
    str, Predicate(_names_an_optimizer), f"{', '.join(OPTIMIZERS)} or a class path such as torch.optim.RMSprop"
]


@dataclass(frozen=True, kw_only=True)
class BatchSettings:
    batch_size: Count = setting("the streams or lines that are read side by side, over all devices", fixed=True)
    bptt: Count = setting("the time steps in a window of truncated backpropagation", fixed=True)
    vary_bptt: StrictBool = setting("draw each window's length around `bptt`, and scale the rate to match", fixed=True)
    rotate: StrictBool = setting("start each stream at a new place in each epoch", default=False, fixed=True)


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    loss: Literal["mean", "sum_over_time"] = setting(
        "`mean`, or `sum_over_time`: summed over a window's steps and averaged over the batch"
    )
    sampled_words: Natural = setting("train with a sampled softmax over this many words; 0 is the full softmax")
    activation_penalty: NonNegative = setting("the weight of a penalty on the mean square of the last layer's output")
    temporal_penalty: NonNegative = setting(
        "the weight of a penalty on that output's change from one time step to the next"
    )
    adversarial: Share = setting(
        "the strength of the adversarial softmax, as a share of a word vector's norm", default=0.0
    )

    def output_words(self, vocab_size: int) -> int:
        """Returns how many words the training loss compares each target with."""
        return min(self.sampled_words or vocab_size, vocab_size)


@dataclass(frozen=True, kw_only=True)
class RateSettings:
    lr: NonNegative = setting("the learning rate, before the schedule scales it")


@dataclass(frozen=True, kw_only=True)
class AverageSettings:
    average: Literal["none", "triggered", "exponential"] = setting(
        "average the weights: `none`, `triggered` or `exponential`", fixed=True
    )
    average_decay: Rate = setting("for `exponential`: the share of the average that each step keeps")


@dataclass(frozen=True, kw_only=True)
class OptimizerSettings(AverageSettings, RateSettings):
    optimizer: OptimizerName = setting("`sgd`, `adamw`, or a class path such as `torch.optim.RMSprop`", fixed=True)
    optimizer_args: dict[str, Any] = setting(
        "arguments for an optimizer's class, as in `model.optimizer_args.momentum=0.9`",
        default_factory=dict,
        fixed=True,
    )
    clip: Positive | None = setting("the largest norm of all gradients together, or null")
    weight_decay: NonNegative = setting("each step multiplies the weights by 1 - lr x weight_decay")
    decay_biases: StrictBool = setting(
        "false spares the biases, so the head's can keep the words' frequencies", default=True
    )
    beta1: Rate = setting("for `adamw`: how slowly the gradients' mean changes")
    beta2: Rate = setting("for `adamw`: how slowly their variance changes")


@dataclass(frozen=True, kw_only=True)
class ScheduleSettings(AverageSettings, RateSettings):
    """Says how the rate changes, and when averaging starts."""

    epochs: Count = setting("the passes over the training text")
    schedule: ScheduleName = setting("`constant`, `step`, `plateau`, `linear` or `cosine`")
    warmup_steps: Natural = setting("the steps over which the rate rises from zero")
    flat_epochs: Natural = setting("for `step`: the epochs at the full rate")
    decay: Share = setting("the rate's factor: for `step` at each later epoch, for `plateau` at each plateau")
    patience: Natural = setting("how many epochs without progress `plateau` and triggered averaging wait")
    cuts: Cuts = setting(
        "pairs `[at, end]` that speed up the schedule from epoch `at`, so that it ends at epoch `end`",
        default_factory=list,
    )


@dataclass(frozen=True, kw_only=True)
class Recipe(ScheduleSettings, OptimizerSettings, LossSettings, BatchSettings, Dropout, Architecture):
    """The `model` section: an architecture and how it is trained."""

    name: str = setting("the preset's name", Role.INDIRECT)
    parameters: Count | Positive | Abbreviated | None = setting(
        "a count of weights such as `2.5M`, which chooses `hidden_size`, or without a cell `embedding_size`",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    recurrent_bias: StrictBool = setting("false holds `bias_hh` at zero", fixed=True)
    init_range: Positive | None = setting(
        "draw all weights uniformly within this; by default PyTorch's range for the layers, 0.1 for words"
    )
    embedding_std: Positive | None = setting(
        "draw the embedding and the head from a normal distribution with this deviation"
    )
    unigram_bias: StrictBool = setting("start the head's bias at the words' log frequencies")
    forget_bias: Finite = setting(
        "added to the first value of the forget gate's bias, in a cell that has one", default=0.0
    )
    keep: Literal["last", "best"] = setting("save the weights that validated `best`, or the `last`")


@dataclass(frozen=True, kw_only=True)
class Config:
    """Holds every setting of a run. `lm.compose` makes one."""

    backend: BackendName = setting("what runs the layers: `fused`, `cudnn` or `unrolled`", Role.SPEED)
    seed: Whole = setting("seeds the first weights, the dropout masks and the order of the text", Role.SEED, fixed=True)
    resume: str | None = setting("a run or a sweep to continue, or `latest`", Role.SHOWN, path=True)
    rerun: str | None = setting(
        "a run to repeat in a new folder, with any overrides, or `latest`", Role.INDIRECT, path=True, default=None
    )
    allow_changes: StrictBool = setting(
        "go on even if the text or your own code has changed", Role.SHOWN, default=False
    )
    snapshots: Snapshots | None = setting(
        "save models at these counts of tokens, or with `log` at 1, 2 and 5 times each power of ten",
        Role.SHOWN,
        default=None,
    )
    init_from: str | None = setting(
        "a run whose model gives the first weights, the shape and the vocabulary", Role.INDIRECT, path=True, fixed=True
    )
    threads: Count | None = setting("the threads of each process; by default the cores are shared out", Role.SPEED)
    tf32: StrictBool = setting("on a GPU, multiply float32 matrices in TF32, on every backend")
    cuda_graph: StrictBool = setting(
        "replay each step, as a CUDA graph on a GPU or from a recording on a CPU", Role.SPEED
    )
    checkpoint_minutes: Positive = setting("the time between two checkpoints within an epoch", Role.SHOWN)
    model: Recipe
    data: DataConfig
    trainer: TrainerOptions
    callbacks: dict[str, Any] = setting(
        "filled by its group: `default`, `minimal` or `detailed`", Role.SHOWN, secret=True
    )
    logger: dict[str, Any] = setting(
        "filled by its group: `tensorboard`, `csv`, `wandb`, `mlflow`, or a list of them",
        Role.SHOWN,
        secret=True,
        default_factory=dict,
    )
    module: ImportPath | None = setting("a subclass of `LanguageModelModule` to train with", default=None, fixed=True)
    extra: dict[str, Any] = setting("your own settings, as in `+extra.NAME=1`", secret=True, default_factory=dict)
    minutes: Minutes | None = setting(
        "scale the recipe so that the whole run takes this long",
        Role.INDIRECT,
        default=None,
        fixed=True,
    )
    scale_up: StrictBool = setting("let the default recipe grow with a large text", Role.INDIRECT, default=True)
    monitor: str = setting(
        "the logged figure that chooses the best weights, stops early, steers a search and ranks runs",
        default=DEFAULT_TAG,
        fixed=True,
    )
    monitor_mode: Literal["min", "max"] | None = setting(
        "`min` or `max`; by default `max` for an accuracy, and otherwise `min`", default=None, fixed=True
    )
    command: tuple[str, ...] = dataclasses.field(default=(), compare=False)  # the overrides that asked for all this

    def __post_init__(self) -> None:
        self.model.check(self.backend)
        texts = ["valid", *self.data.also, *([LONGER] if self.data.is_task else [])]
        if self.monitor in [f"{text}_{kind}" for text in texts for kind in ("ppl", "accuracy")]:
            raise UserError(f"monitor= takes a logged tag, and not a key of results.json; use {tag_of(self.monitor)}")
        has_own_code = self.module is not None or any(
            not str(path).startswith("lm.") for path in targets_in(self.callbacks)
        )
        if (
            self.monitor in [f"accuracy/{text}" for text in texts]
            and self.data.answer_mark is None
            and not has_own_code
        ):
            raise UserError(f"monitor={self.monitor} needs answers; add data.answer_mark, or monitor a perplexity")

    @classmethod
    def from_settings(cls, settings: Settings, command: Sequence[str] = ()) -> Self:
        """Checks settings that are laid out as in config.yaml. A key that they lack has that file's value."""
        settings = with_defaults(settings)
        trainer = TrainerOptions.from_section(settings["trainer"])
        return validation.parse(cls, settings | {"trainer": trainer, "command": tuple(command)})

    def as_settings(self) -> Settings:
        """Returns the settings as a run saves them, in the order of conf/config.yaml."""
        settings = dataclasses.asdict(self) | {"trainer": self.trainer.as_section()}
        del settings["command"]
        settings["extra"] = credentials.hide("extra", settings["extra"])
        settings["model"]["cuts"] = [list(cut) for cut in self.model.cuts]
        if self.model.cell_equations is None:
            del settings["model"]["cell_equations"]
        return with_defaults(settings)

    @property
    def monitored(self) -> Monitor:
        return Monitor(self.monitor, self.monitor_mode)

    @property
    def given_keys(self) -> set[str]:
        """The keys and groups that the user has overridden."""
        return set(map(key_of, self.command))

    @property
    def import_paths(self) -> list[str]:
        """Every import path that takes part in training: the parts, the module, the optimizer and the callbacks."""
        names = [*self.model.own_parts, self.module, self.model.cell, self.model.optimizer, *targets_in(self.callbacks)]
        return [name for name in names if isinstance(name, str) and is_import_path(name)]

    @property
    def generator_seed(self) -> int:
        """The seed in the 64 bits that generators take. `seed` itself may be any integer."""
        return self.seed % 2**64

    def hyperparameters(self) -> dict[str, Any]:
        """Returns the settings that decide the result in any Trainer, by dotted key."""
        settings = self.as_settings()
        return for_tables({key: settings[key] for key in ("backend", "seed", "model", "data", "extra")})
