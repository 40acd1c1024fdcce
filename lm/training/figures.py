"""The side of the module that callbacks use: its recipe, its position, its figures, and the way to log them."""

import dataclasses
import time
from collections.abc import Mapping
from typing import Any

from pytorch_lightning import LightningModule
from torch import Tensor

from lm.data.corpus import Corpus
from lm.model.perplexity import perplexity
from lm.training.config import Config, Recipe
from lm.training.guard import Step
from lm.training.optim.schedule import TrainingProgress, schedule_epochs
from lm.training.recent import RecentSteps


class ModuleWithFigures(LightningModule):
    """The base of `LanguageModelModule`, which sets these attributes. Nothing here trains, and all hooks are there."""

    config: Config
    corpus: Corpus
    weights: list[Tensor]  # those that are trained
    progress: TrainingProgress
    steps: RecentSteps
    started: float  # by `time.monotonic`
    _training_since: float | None  # likewise, while training runs
    _step_with_position: int | None  # the last whose position has been logged

    @property
    def recipe(self) -> Recipe:
        return self.config.model

    @property
    def recent(self) -> list[Step]:
        """The steps since the last log point."""
        return self.steps.steps

    @property
    def recent_losses(self) -> list[float]:
        """Their losses over all processes. They are all there when `log_due` is true."""
        return self.steps.losses

    @property
    def log_due(self) -> bool:
        return self.steps.log_due

    @property
    def is_within_step(self) -> bool:
        """Whether gradients have been accumulated, and the weights have yet to move."""
        return bool(self.steps.windows)

    @property
    def epochs(self) -> int:
        """How many the schedule spans."""
        return schedule_epochs(self.recipe, self.trainer.max_epochs)

    @property
    def windows(self) -> int:
        """In the current epoch."""
        return int(self.trainer.num_training_batches)

    @property
    def epoch_finished(self) -> bool:
        return self.progress.window >= self.windows

    @property
    def seconds(self) -> float:
        """Wall time of the run, earlier processes included."""
        return self.progress.seconds + time.monotonic() - self.started

    @property
    def training_seconds(self) -> float:
        """That part of `seconds` which training and its validations took."""
        if self._training_since is None:
            return self.progress.training_seconds
        return self.progress.training_seconds + time.monotonic() - self._training_since

    @property
    def epochs_done(self) -> float:
        """With the fraction of the current one."""
        if self.progress.window == 0:
            return self.progress.epoch
        return self.progress.epoch + self.progress.window / self.windows

    @property
    def train_ppl(self) -> float | None:
        """Over the current epoch, or the last one if the next has not begun."""
        if self.steps.epoch_tokens:
            return perplexity(self.steps.epoch_loss, self.steps.epoch_tokens)
        return self.progress.train_ppl

    def log_scalars(self, metrics: Mapping[str, float]) -> None:
        """Sends them to every logger at the current step, without `self.log`'s 0.3 ms for each value."""
        if self._step_with_position != self.progress.step:
            self._step_with_position = self.progress.step
            metrics = {"progress/tokens": self.progress.tokens, "progress/epoch": self.epochs_done, **metrics}
        for logger in self.trainer.loggers:
            logger.log_metrics(dict(metrics), self.progress.step)

    def sum_over_processes(self, values: Tensor) -> Tensor:
        if self.trainer.world_size == 1:
            return values
        return self.trainer.strategy.reduce(values.to(self.trainer.strategy.root_device, copy=True), reduce_op="sum")

    def mean_over_processes(self, values: Tensor) -> Tensor:
        if self.trainer.world_size == 1:
            return values
        return self.sum_over_processes(values) / self.trainer.world_size

    def corpus_results(self) -> dict[str, Any]:
        corpus = self.corpus
        return {
            "vocab_size": len(corpus.vocabulary),
            "parameters": sum(weight.numel() for weight in self.weights),
            "unknown_rate": corpus.unknown_rates(),
            "overlap": corpus.overlap,
            "spelling": "vocabulary",  # what its spelling model learns from
            "measures": {split: dataclasses.asdict(measure) for split, measure in corpus.measures.items()},
            "data_hashes": corpus.file_hashes,
            "token_hashes": corpus.token_hashes,
            "vocabulary_hash": corpus.vocabulary.digest(),
        }
