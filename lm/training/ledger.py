"""What a run has done so far: its position, its losses, its time and its results."""

import dataclasses
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from pytorch_lightning import Trainer
from torch import Tensor

from lm.data.corpus import Corpus
from lm.data.further_texts import hash_of
from lm.model.perplexity import perplexity
from lm.model.totals import LossTotal
from lm.runs.figures import is_blown_up
from lm.runs.monitor import Monitor
from lm.system.errors import UserError
from lm.training.config import Recipe
from lm.training.guard import Diverged
from lm.training.optim.schedule import TrainingProgress, schedule_epochs
from lm.training.random_state import RandomState
from lm.training.recent import RecentSteps


class Ledger:
    """Holds the figures of one module. The callbacks in keepers.py write them, and all others read them."""

    def __init__(self, recipe: Recipe, monitor: Monitor, random_state: RandomState) -> None:
        self.recipe = recipe
        self.monitor = monitor
        self.started = time.monotonic()
        # Training goes on from this state, whatever is drawn meanwhile. It is None while training runs.
        self.random_state: RandomState | None = random_state
        self.attached_trainer: Trainer | None = None
        self.totals: dict[int, LossTotal] = {}  # of the validation, test or prediction that is running, by loader
        self.seconds_in_partial_validations = 0.0  # The throughput leaves this time out.
        self._training_since: float | None = None
        self._corpus_results: dict[str, Any] = {}
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forgets how the present weights were reached."""
        self.progress = TrainingProgress()
        self.steps = RecentSteps()
        # The current weights' validation metrics, by their names in results.json. It is None until they are validated.
        self.figures: dict[str, float] | None = None
        self.validated_checksum: int | None = None  # of the weights that `figures` were measured on
        self.test_figures: dict[str, float] = {}
        self.scalars: dict[str, float] = {}  # the values passed to `log_scalars` since the last validation
        # This is set while a validation waits for the monitored metric to be logged.
        self.on_monitored: Callable[[float], None] | None = None
        self.resumed_gradients: list[Tensor | None] = []  # from a checkpoint saved between two steps
        self._step_with_position: int | None = None
        self.restore_results({})

    def describe_corpus(self, corpus: Corpus, parameters: int, of_words: int) -> None:
        """Adds the results that are known before training. `of_words` counts the embedding and softmax weights."""
        self._corpus_results = {
            "vocab_size": len(corpus.vocabulary),
            "parameters": parameters,
            "non_embedding_parameters": parameters - of_words,
            "train_ppl_is_estimate": self.recipe.output_words(len(corpus.vocabulary)) < len(corpus.vocabulary),
            "unknown_rate": corpus.unknown_rates(),
            "overlap": corpus.known_overlap(),
            "spelling": "vocabulary",  # what its spelling model learns from
            "measures": {split: dataclasses.asdict(measure) for split, measure in corpus.measures.items()},
            "data_hashes": corpus.file_hashes,
            "token_hashes": corpus.token_hashes,
            "vocabulary_hash": corpus.vocabulary.digest(),
            "further_hashes": {name: hash_of(text) for name, text in corpus.further.items()},
            "answers": {split: int(answers.sum()) for split, answers in corpus.answers.items()},
        }
        self.restore_results(self.results)

    def restore_results(self, saved: Mapping[str, Any]) -> None:
        """Takes a checkpoint's results, except those that describe the corpus."""
        self.results: dict[str, Any] = {**saved, **self._corpus_results}

    def total_of(self, loader: int, device: torch.device) -> LossTotal:
        if loader not in self.totals:
            self.totals[loader] = LossTotal(device)
        return self.totals[loader]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of a module has no Trainer."""
        return vars(self) | {"attached_trainer": None, "on_monitored": None}

    @property
    def trainer(self) -> Trainer:
        if self.attached_trainer is None:
            raise UserError(
                "the module's own callbacks are not running; use it in a Trainer, and if it has its own "
                "configure_callbacks, return those of super().configure_callbacks() too"
            )
        return self.attached_trainer

    # Position

    @property
    def epochs(self) -> int:
        """The number of epochs that the schedule spans."""
        return schedule_epochs(self.recipe, self.trainer.max_epochs)

    @property
    def windows(self) -> int:
        """The number of windows in the current epoch."""
        return int(self.trainer.num_training_batches)

    @property
    def epoch_finished(self) -> bool:
        return self.progress.window >= self.windows

    @property
    def epochs_done(self) -> float:
        """The finished epochs, plus the finished share of the current one."""
        if self.progress.window == 0:
            return self.progress.epoch
        return self.progress.epoch + self.progress.window / self.windows

    @property
    def is_within_step(self) -> bool:
        """Whether gradients have been accumulated, and the weights have yet to move."""
        return bool(self.steps.windows)

    def close_epoch(self) -> None:
        """Moves the position on to the start of the next epoch."""
        self.progress.train_ppl = self.train_ppl
        self.steps.windows = []
        self.steps.epoch_loss = 0.0
        self.steps.epoch_tokens = 0
        self.progress.finish_epoch(self.recipe, self.monitor, self.progress.epoch_monitored)

    # Time

    @property
    def seconds(self) -> float:
        """The wall time of the run, including the processes that it was resumed from."""
        return self.progress.seconds + time.monotonic() - self.started

    @property
    def training_seconds(self) -> float:
        """The part of `seconds` that training and its validations took."""
        if self._training_since is None:
            return self.progress.training_seconds
        return self.progress.training_seconds + time.monotonic() - self._training_since

    def start_clock(self) -> None:
        self._training_since = time.monotonic()

    def stop_clock(self) -> None:
        self.progress.training_seconds = self.training_seconds
        self._training_since = None

    # Losses and logging

    @property
    def train_ppl(self) -> float | None:
        """The perplexity over the current epoch, or over the last one if the next has not begun."""
        if self.steps.epoch_tokens:
            return perplexity(self.steps.epoch_loss, self.steps.epoch_tokens)
        return self.progress.train_ppl

    def check_perplexity(self, valid_ppl: float | None) -> None:
        """Raises `Diverged` if the perplexity is far above that of a uniform guess.

        A task with answers is judged by its training perplexity, since a healthy model can be confidently wrong on
        held-out answers.
        """
        is_valid = valid_ppl is not None and not self.results["answers"]
        kind, value = ("validation", valid_ppl) if is_valid else ("training", self.train_ppl)
        words = self.results["vocab_size"]
        if is_blown_up(value, words) and not self.progress.has_own_loss:
            raise Diverged(
                f"diverged: the {kind} perplexity is {value:.3g} at step {self.progress.step}, where a blind guess has "
                f"{words:,}; lower model.lr or model.clip"
            )

    def read_losses(self) -> None:
        """Turns the recent losses into numbers, which makes a GPU wait. Raises `Diverged` if one is not finite."""
        if self.steps.has_unread_losses:
            self.steps.read_losses(self.mean_over_processes, self.trainer.lightning_module)

    def make_log_point(self) -> None:
        """Tells the callbacks that have yet to see this step to log the recent steps."""
        self.read_losses()
        self.steps.log_due = True

    def log_scalars(self, metrics: Mapping[str, float]) -> None:
        """Sends the values to every logger at the current step. The first call of a step adds its position."""
        if self._step_with_position != self.progress.step:
            self._step_with_position = self.progress.step
            metrics = {"progress/tokens": self.progress.tokens, "progress/epoch": self.epochs_done, **metrics}
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), self.progress.step)
        self.scalars |= metrics
        if self.on_monitored is not None and self.monitor.tag in metrics:
            self.on_monitored(float(metrics[self.monitor.tag]))

    def sum_over_processes(self, values: Tensor) -> Tensor:
        if self.trainer.world_size == 1:
            return values
        strategy = self.trainer.strategy
        return strategy.reduce(values.to(strategy.root_device, copy=True), reduce_op="sum")

    def mean_over_processes(self, values: Tensor) -> Tensor:
        if self.trainer.world_size == 1:
            return values
        return self.sum_over_processes(values) / self.trainer.world_size
