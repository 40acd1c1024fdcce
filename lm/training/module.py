"""The LightningModule. It works in any Trainer, and a subclass may override any hook."""

import dataclasses
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from pytorch_lightning import Callback, LightningModule
from torch import Tensor

from lm.data.batches import Window
from lm.data.corpus import Corpus
from lm.model import Features, LanguageModel, State
from lm.model.network import carried
from lm.model.predicting import losses_in
from lm.runs import checkpoints, model_folder
from lm.runs.checkpoints import Checkpoint
from lm.system.errors import UserError
from lm.training import checkpointing, loop_state
from lm.training.config import Config, Recipe
from lm.training.datamodule import TextDataModule
from lm.training.evaluation import EvaluationKeeper
from lm.training.first_text import training_corpus
from lm.training.guard import Step
from lm.training.initialisation import check_parts, first_model, seeded_model
from lm.training.keepers import TrainingKeeper, refuse_unsupported
from lm.training.ledger import Ledger
from lm.training.objective import Objective
from lm.training.optim.schedule import TrainingProgress
from lm.training.optim.updates import Updates
from lm.training.random_state import RandomState
from lm.training.step.runner import StepRunner
from lm.training.weights import checksum, trainable_weights


class LanguageModelModule(LightningModule):
    """Trains the recipe `config.model`. Limits, devices, precision, loggers and callbacks are the Trainer's.

    By default the corpus is that of `config.data`, and the weights are drawn from `config.seed`.
    """

    def __init__(self, config: Config, corpus: Corpus | None = None, model: LanguageModel | None = None) -> None:
        super().__init__()
        self.config = config
        self.corpus = training_corpus(config) if corpus is None else corpus
        if model is None:
            check_parts(config, self.corpus, torch.device(config.trainer.device_type))
        with torch.random.fork_rng(devices=[]):
            self.model = first_model(config, self.corpus) if model is None else model
            random_state = RandomState(torch.get_rng_state())
        self.objective = Objective(config.model, self.corpus.counts)

        self.ledger = Ledger(config.model, config.monitored, random_state)
        self.updates = Updates(
            dataclasses.replace(config.model, vary_bptt=False) if config.data.by_line else config.model
        )
        self.runner = StepRunner(config, self.ledger, self.updates, LanguageModelModule)
        self.keepers: list[Callback] = [
            TrainingKeeper(config, self.ledger, self.updates, self.runner),
            EvaluationKeeper(config, self.ledger, self.updates),
        ]
        self._describe_corpus()
        self.save_hyperparameters(_without_interpolations(config.hyperparameters()))

    def forward(self, ids: Tensor, state: State | None = None) -> Features:
        """Runs the network over ids [steps, batch]."""
        return self.model(ids, state)

    def training_step(self, window: Window, batch_idx: int) -> Tensor:
        """Returns the window's loss with the recipe's penalties, and carries the network's state to the next."""
        runner = self.runner
        self.progress.has_own_loss = False
        if (replayed := runner.replay(self.model, self.objective, window)) is not None:
            return replayed  # The fast path has repeated the lines below, from a recording or a CUDA graph.
        value, loss, runner.state = self.objective(self.model, window, runner.state_before, runner.catch_up)
        self.ledger.steps.note_loss(loss)
        return value

    def log_probabilities(self, window: Window) -> Tensor:
        """Returns every word's log-probability [steps, streams, vocabulary], for a `training_step` of your own."""
        runner = self.runner
        log_probabilities, state = self.model.log_probabilities(self.model(window.inputs, runner.state_before))
        runner.state = carried(state, runner.state_before)
        losses = losses_in(log_probabilities.detach(), window.targets.clamp(min=0))
        if window.padded:
            _, counted = window.sizes(self.trainer.world_size)
            self.ledger.steps.note_loss(losses.where(window.targets >= 0, 0).sum() * self.trainer.world_size / counted)
        else:
            self.ledger.steps.note_loss(losses.mean())
        return log_probabilities

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.runner.backward(loss, *args, **kwargs)

    def validation_step(self, window: Window, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.ledger.total_of(dataloader_idx, self.device).read(self.model, window)

    def test_step(self, window: Window, batch_idx: int, dataloader_idx: int = 0) -> None:
        self.ledger.total_of(dataloader_idx, self.device).read(self.model, window)

    def predict_step(self, window: Window, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        """Returns the log-probability of each of the window's targets, step by step and without the padding."""
        return -self.ledger.total_of(dataloader_idx, self.device).read(self.model, window)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.updates.recipes_optimizer(trainable_weights(self), self.model.fused)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """Applies the Trainer's clipping, and then the recipe's."""
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        self.updates.clip_and_decay(optimizer)

    def configure_callbacks(self) -> list[Callback]:
        attached = loop_state.callbacks_of(self.trainer)
        refuse_unsupported(attached, self.recipe)
        return [keeper for keeper in self.keepers if keeper not in attached]

    def setup(self, stage: str) -> None:
        """Adopts the text that is trained on, which may be another than the one that gave the vocabulary."""
        data = getattr(self.trainer, "datamodule", None)
        if stage == "fit" and isinstance(data, TextDataModule):
            self.config = dataclasses.replace(self.config, data=data.config.data)
            self.corpus = data.corpus
            self.objective = Objective(self.recipe, self.corpus.counts)
            self._describe_corpus()

    def _describe_corpus(self) -> None:
        weights = trainable_weights(self)
        of_words = set(self.model.word_weights())
        counts = [sum(weight.numel() for weight in part) for part in (weights, of_words.intersection(weights))]
        self.ledger.describe_corpus(self.corpus, *counts)

    def cut_schedule(self, at: float, end: float) -> None:
        """Hurries the schedule from epoch `at` on, so that it is over at epoch `end`."""
        recipe = dataclasses.replace(self.recipe, cuts=[*self.recipe.cuts, (at, end)])
        self.config = dataclasses.replace(self.config, model=recipe)
        self.ledger.recipe = recipe

    # Saving and loading

    def save_model(self, folder: str | os.PathLike[str], force: bool = False) -> None:
        """Writes the network for `lm.load` and the commands, with the averaged weights if there are any.

        Without `force`, it replaces a model only if that is unchanged since wordlm saved it.
        """
        path = Path(folder).expanduser().resolve()
        model_folder.check_replaceable(path)
        if path.exists() and not force and model_folder.run_of(path) is not None:
            raise UserError(f"{path} belongs to a run, whose figures would not be this model's; give another folder")
        if any(path.glob("*")) and not force and not model_folder.is_as_saved(path):
            raise UserError(f"{path} holds a model that is not known to be unchanged; give a new folder, or force=True")
        with self.validated_weights():
            model_folder.save(path, self.model, self.corpus.vocabulary, self.config.data, self.corpus.token_hashes)

    @contextmanager
    def validated_weights(self) -> Iterator[None]:
        """Gives the network its averaged weights within the block. It also has them in validation and after `fit`."""
        held_average = self.updates.holds_average
        self.updates.hold_average(True)
        try:
            yield
        finally:
            self.updates.hold_average(held_average)

    def replace_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Loads a `state_dict` to validate, test or save, and lets go of the optimizer and its average."""
        self.updates.forget_optimizer()
        self.load_state_dict(weights)

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.ledger.read_losses()  # so that no checkpoint follows a step that diverged
        self.updates.catch_up_all()  # Lightning calls no callback for a checkpoint of the weights alone
        checkpointing.put_weights_in_place(checkpoint, self, self.updates)
        state = [] if self.config.data.by_line else self.runner.state
        checkpointing.add_run(checkpoint, self.config, self.corpus, self.ledger, state)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoints.upgrade(checkpoint)
        checkpointing.check_vocabulary(checkpoint, self.corpus)
        self.updates.forget_optimizer()
        self.ledger.figures = checkpoint["wordlm"]["figures"]
        validated = checkpointing.validated_state_dict(checkpoint, self)
        self.ledger.validated_checksum = checksum(self, validated)
        if loop_state.is_fitting(self._trainer):
            self.runner.state = checkpointing.resume(checkpoint, self.ledger)
            self.updates.resumed_groups = checkpointing.saved_groups(checkpoint, self)
        else:
            checkpoint["state_dict"] = validated

    def save_hyperparameters(self, *args: Any, ignore: Any = None, frame: Any = None, logger: bool = True) -> None:
        """Saves the constructor's arguments as Lightning does, except ours, which a checkpoint holds in its own way."""
        ignored = [ignore] if isinstance(ignore, str) else list(ignore or [])
        caller = frame or sys._getframe(1)
        super().save_hyperparameters(*args, ignore=[*ignored, "config", "corpus", "model"], frame=caller, logger=logger)

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: str | os.PathLike[str],
        map_location: torch.device | str | None = None,
        strict: bool | None = None,
        weights_only: bool | None = True,
        **arguments: Any,
    ) -> Self:
        """Returns the module, with the averaged weights if there are any. It needs no text, and unpickles no code.

        `arguments` go to the constructor, where `config=` replaces the saved settings.
        """
        if not isinstance(checkpoint_path, str | os.PathLike):
            raise UserError("load_from_checkpoint needs a path; write the file to disk")
        checkpoint = checkpoints.read_checkpoint(Path(checkpoint_path).expanduser())
        saved_config = Config.from_settings(checkpoint["wordlm"]["config"])
        corpus = checkpointing.saved_corpus(checkpoint, saved_config)
        config = arguments.pop("config", saved_config)
        with torch.random.fork_rng(devices=[]):
            parts = {"config": config, "corpus": corpus, "model": seeded_model(config, corpus)}
            module = cls(**checkpointing.constructor_arguments(cls, checkpoint, parts) | arguments)
        module.updates.may_import_optimizer = config is not saved_config
        module.on_load_checkpoint(checkpoint)
        module.load_state_dict(checkpoint["state_dict"], module.strict_loading if strict is None else strict)
        return module.to(map_location or "cpu")

    # What a callback can read

    @property
    def recipe(self) -> Recipe:
        """The `model` section of `config`."""
        return self.config.model

    @property
    def progress(self) -> TrainingProgress:
        """How far the run has come, in steps, tokens and epochs."""
        return self.ledger.progress

    @property
    def seconds(self) -> float:
        """The run's wall time so far."""
        return self.ledger.seconds

    @property
    def is_within_step(self) -> bool:
        """Whether gradients have been accumulated that the weights have yet to take."""
        return self.ledger.is_within_step

    @property
    def log_due(self) -> bool:
        """Whether the callbacks log at this step."""
        return self.ledger.steps.log_due

    @property
    def recent(self) -> list[Step]:
        """The steps since the callbacks last logged."""
        return self.ledger.steps.steps

    @property
    def recent_losses(self) -> list[float]:
        """A token's mean loss in each `recent` step, over all processes. It is complete when `log_due` is true."""
        return self.ledger.steps.losses

    @property
    def train_ppl(self) -> float | None:
        """The training perplexity over the epoch so far."""
        return self.ledger.train_ppl

    @property
    def valid_ppl(self) -> float | None:
        """The validation perplexity of the present weights, or None if they have not been validated."""
        return (self.figures or {}).get("valid_ppl")

    @property
    def figures(self) -> dict[str, float] | None:
        """All validation metrics of the present weights, by their names in results.json, or None."""
        return self.ledger.figures

    @property
    def results(self) -> dict[str, Any]:
        """What goes into results.json. A callback may add to it."""
        return self.ledger.results

    @results.setter
    def results(self, results: dict[str, Any]) -> None:  # for `module.results |= ...`
        self.ledger.results = results

    def log_scalars(self, metrics: Mapping[str, float]) -> None:
        """Sends the values to every logger at the current step. It is quicker than Lightning's `log`."""
        self.ledger.log_scalars(metrics)


def _without_interpolations(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Escapes `${`. Lightning's loggers pass the values through OmegaConf, which would read it as its own syntax."""
    return {key: v.replace("${", r"\${") if isinstance(v, str) else v for key, v in hyperparameters.items()}
