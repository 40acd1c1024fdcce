"""The LightningModule. It works in any Trainer, and needs no callback of ours."""

import dataclasses
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from lm.data.batches import Window
from lm.data.corpus import Corpus
from lm.model import Features, LanguageModel, State
from lm.model.perplexity import known_perplexity, perplexity
from lm.rnn.masks import Masks
from lm.runs import checkpoints, model_folder
from lm.runs.checkpoints import Checkpoint
from lm.system import hardware
from lm.system.errors import UserError
from lm.training import checkpointing, loop_state
from lm.training.checkpointing import RandomState
from lm.training.config import Config
from lm.training.datamodule import TextDataModule
from lm.training.evaluation import LossTotal
from lm.training.figures import ModuleWithFigures
from lm.training.guard import check_perplexity
from lm.training.initialisation import first_model, seeded_model, training_corpus
from lm.training.objective import Objective
from lm.training.optim import averaging
from lm.training.optim.schedule import TrainingProgress, check_schedule_lasts, learning_rate
from lm.training.optim.updaters import Updater, build_updater, imports_other_code
from lm.training.recent import RecentSteps
from lm.training.step import fast_paths
from lm.training.step.passes import Passes

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_STEPS_KEPT_WITHOUT_LOGGING = 50


class LanguageModelModule(ModuleWithFigures):
    """Trains `config.model`. Limits, devices, precision, loggers and callbacks are the Trainer's.

    By default the corpus is that of `config.data`, and the weights are drawn from `config.seed`.
    This class has Lightning's hooks. `recipe`, `windows`, `epochs` and all else that is only read are in figures.py.
    """

    def __init__(self, config: Config, corpus: Corpus | None = None, model: LanguageModel | None = None) -> None:
        super().__init__()
        self.config = config
        self.corpus = training_corpus(config) if corpus is None else corpus
        with torch.random.fork_rng(devices=[]):
            self.model = first_model(config, self.corpus) if model is None else model
            # Training goes on from this state, whatever is drawn meanwhile. It is None while training runs.
            self.random_state: RandomState | None = RandomState(torch.get_rng_state())
        self.objective = Objective(self.recipe, self.corpus.counts)
        self._find_trained_weights()
        self.started = time.monotonic()
        self._training_since = None
        self._may_import_optimizer = True
        self._step_rate = 0.0  # of the step that is being taken
        self._total = LossTotal(self.device)  # of the validation or the test that is running
        self._start_afresh()
        self.save_hyperparameters(_without_interpolations(config.hyperparameters()))

    def _find_trained_weights(self) -> None:
        trained = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        self.weights = list(trained.values())
        self.weight_names = list(trained)
        self.layers = [self.model.layer_of(name) for name in trained]  # the name of each weight's layer

    def _start_afresh(self) -> None:
        """Keeps the weights, and forgets how they were reached."""
        self.progress = TrainingProgress()
        self.results: dict[str, Any] = self.corpus_results()  # callbacks add to it, and results.json shows it
        self.valid_ppl: float | None = None  # of the current weights
        self.test_ppl: float | None = None
        self.steps = RecentSteps()
        self.passes = Passes()
        self._step_with_position = None
        self.resumed_gradients: list[Tensor | None] = []
        self._forget_optimizer()

    def _forget_optimizer(self) -> None:
        self._updater: Updater | None = None
        self.holds_average = False  # whether `model` has changed places with the average

    def forward(self, ids: Tensor, state: State | None = None) -> Features:
        """Reads ids [steps, batch]."""
        return self.model(ids, state)

    def save_model(self, folder: str | os.PathLike[str]) -> None:
        """Writes the weights that validate, the average if there is one, for `lm.load` and the verbs."""
        path = Path(folder).expanduser().resolve()
        model_folder.check_replaceable(path)
        with self.validated_weights():
            model_folder.save(path, self.model, self.corpus.vocabulary, self.config.data, self.corpus.token_hashes)

    @contextmanager
    def validated_weights(self) -> Iterator[None]:
        """Within the block `model` has the average, if there is one. So it has in validation, and after `fit`."""
        held_average = self.holds_average
        self._hold_average(True)
        try:
            yield
        finally:
            self._hold_average(held_average)

    def replace_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Loads a `state_dict` to validate, test or save, and lets go of the optimizer and its average."""
        self._forget_optimizer()
        self.load_state_dict(weights)

    # Setting up

    def setup(self, stage: str) -> None:
        trainer = self.trainer
        if trainer.precision not in _PRECISIONS:
            raise UserError(f"the weights stay in float32, so precision={trainer.precision} cannot be; use bf16-mixed")
        if trainer.strategy.root_device.type == "mps":  # a Trainer's own choice on a Mac
            raise hardware.no_mac_gpu('Trainer(accelerator="cpu")')
        if trainer.strategy.root_device.type == "cuda":
            hardware.set_tf32(self.config.tf32 and stage != "test")  # the test is as `evaluate` has it
        if stage != "fit":
            return
        self.model.use_masks(Masks(trainer.global_rank, trainer.world_size))
        data = getattr(trainer, "datamodule", None)
        if isinstance(data, TextDataModule):
            self._adopt_text(data)
        if trainer.global_step == 0 and self.progress.total_windows > 0:  # a new Trainer for trained weights
            self._start_afresh()
        if self._updater is None:
            self._find_trained_weights()  # the user may have frozen some

    def _adopt_text(self, data: TextDataModule) -> None:
        """The text that is trained on may be another than the one that gave the vocabulary."""
        self.config = dataclasses.replace(self.config, data=data.config.data)
        self.corpus = data.corpus
        self.objective = Objective(self.recipe, self.corpus.counts)
        self.results |= self.corpus_results()

    @property
    def updater(self) -> Updater:
        if self._updater is None:
            name = self.recipe.optimizer
            if imports_other_code(name) and not self._may_import_optimizer:
                raise UserError(f"a checkpoint cannot make wordlm import {name}; give load_from_checkpoint a config=")
            self._updater = build_updater(self.weights, self.recipe, self.model.fused)
        return self._updater

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        return self.updater.optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self._scales_loss and self.optimizer.defaults.get("fused"):
            raise UserError("with 16-mixed, a fused optimizer's gradients cannot be clipped; drop optimizer_args.fused")
        return self.optimizer

    @property
    def _scales_loss(self) -> bool:
        return getattr(self.trainer.precision_plugin, "scaler", None) is not None

    def on_train_start(self) -> None:
        trainer = self.trainer
        if trainer.optimizers != [self.optimizer] or trainer.lr_scheduler_configs:
            raise UserError(
                "the recipe clips, decays and schedules its own optimizer, so configure_optimizers cannot give "
                "another or a scheduler; use model.optimizer= with a class path, and model.schedule="
            )
        epoch_steps = math.ceil(self.windows / trainer.accumulate_grad_batches)
        check_schedule_lasts(self.recipe, trainer.max_epochs, trainer.max_steps, epoch_steps)
        self._hold_average(False)
        fast_paths.choose(self, LanguageModelModule)
        self._set_learning_rate()
        for weight, gradient in zip(self.weights, self.resumed_gradients, strict=False):
            weight.grad = None if gradient is None else gradient.to(self.device)
        self.resumed_gradients = []
        if self.random_state is not None:
            self.random_state.restore(self.device, self.config.generator_seed)
            self.random_state = None
        self._training_since = time.monotonic()

    def on_train_end(self) -> None:
        self.progress.training_seconds = self.training_seconds
        self._training_since = None
        self.random_state = RandomState.of(self.device)
        self.model.sparse_gradients = False
        self.passes.drop_replays()
        self._hold_average(True)

    # Training

    def on_train_epoch_start(self) -> None:
        if self.progress.window > 0:  # a second `fit` goes on from the next epoch, if the first was cut short
            self.steps.windows = []
            self._close_epoch()

    def training_step(self, window: Window, batch_idx: int) -> Tensor:
        needs_single_windows = self.model.sparse_gradients or self.passes.options.optimizer is not None
        if needs_single_windows and self.trainer.accumulate_grad_batches != 1:  # a callback has raised it
            self.passes.stop_replaying()
        is_new = batch_idx >= self.progress.window  # L-BFGS asks for the same window several times
        if is_new:
            self.passes.move_on(self.model, window, starts_epoch=batch_idx == 0)
        if self.passes.options.optimizer is not None:  # its step may be taken along with the passes
            self._scale_rate(windows=1, tokens=window.targets.numel())
        value, loss = self.passes.forward(self.model, self.objective, window)
        if is_new:
            tokens = window.targets.numel() * self.trainer.world_size
            self.steps.add_window(loss, tokens)
            self.progress.tokens += tokens
            self.progress.window = batch_idx + 1
            self.progress.total_windows += 1
            self.valid_ppl = None
        return value

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: torch.optim.Optimizer) -> None:
        for weight in self.weights:
            weight.grad = None

    def backward(self, loss: Tensor, *args: Any, **kwargs: Any) -> None:
        self.passes.backward(loss, self.trainer.accumulate_grad_batches)

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        """The last hook before the weights move. `model.clip` applies after any clipping of the Trainer's."""
        if gradient_clip_val:
            self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)
        self._scale_rate(len(self.steps.windows), self.steps.waiting_tokens)
        self.updater.take_gradients()

    def _scale_rate(self, windows: int, tokens: int) -> None:
        """Or a short window's tokens would weigh more."""
        if self.recipe.vary_bptt and self.recipe.loss == "mean":
            usual_tokens = windows * self.recipe.bptt * self.recipe.batch_size
            self.optimizer.param_groups[0]["lr"] = self._step_rate * tokens / usual_tokens

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """The closure runs `training_step`, `backward` and `configure_gradient_clipping`."""
        self._step_rate = self.optimizer.param_groups[0]["lr"]
        self.updater.begin_step(average=self.recipe.average == "exponential" or self.progress.triggered)
        optimizer.step(closure=optimizer_closure)
        norms = self.updater.end_step()
        if self._scales_loss and norms is not None and not norms.isfinite().all():
            norms = None  # float16's scaler has skipped the step, as it often does
        self.optimizer_zero_grad(epoch, batch_idx, optimizer)  # now, so that the next forward pass has the memory
        self.progress.step += 1
        self.steps.add_step(self.progress.step, self._step_rate, norms)
        self._set_learning_rate()
        if self._is_log_point():
            self.make_log_point()
        elif not self.on_gpu or self.epoch_finished:
            self.read_losses()

    def _set_learning_rate(self) -> None:
        progress = self.progress
        if self.steps.windows:  # a step's rate is that of its first window
            progress = dataclasses.replace(progress, window=progress.window - len(self.steps.windows))
        rate = learning_rate(self.recipe, progress, self.windows, self.epochs)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def _is_log_point(self) -> bool:
        trainer = self.trainer
        progress = self.progress
        ends_last_epoch = self.epoch_finished and progress.epoch + 1 == trainer.max_epochs
        if ends_last_epoch or progress.step == trainer.max_steps:
            return True
        interval: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        return progress.step % (interval or _STEPS_KEPT_WITHOUT_LOGGING) == 0

    def make_log_point(self) -> None:
        """Tells the callbacks that have yet to see this step to log `recent`."""
        self.read_losses()
        self.steps.log_due = True

    def read_losses(self) -> None:
        """Fills `recent_losses`, which makes a GPU wait, and raises `Diverged` if one is not finite."""
        self.steps.read_losses(self.mean_over_processes, self.weights, self.layers)

    def on_train_epoch_end(self) -> None:
        self.finish_epoch()

    def finish_epoch(self) -> None:
        """Moves `progress` on to the next epoch. It does nothing if this one was cut short, or a second time."""
        if self.epoch_finished:
            self._close_epoch()

    def _close_epoch(self) -> None:
        self.progress.train_ppl = self.train_ppl
        self.steps.epoch_loss = 0.0
        self.steps.epoch_tokens = 0
        self.progress.finish_epoch(self.recipe, self.progress.epoch_valid_ppl)
        self._set_learning_rate()

    # Validation and the test, on the averaged weights if there are any

    @property
    def has_average(self) -> bool:
        return self._updater is not None and bool(averaging.averages(self.optimizer))

    def _hold_average(self, hold: bool) -> None:
        if hold != self.holds_average and self.has_average:
            averaging.swap_average(self.optimizer)
            self.holds_average = hold

    def on_validation_start(self) -> None:
        self.read_losses()
        self._hold_average(True)
        self._total = LossTotal(self.device)

    def validation_step(self, window: Window, batch_idx: int) -> None:
        self._total.read(self.model, window)

    def on_validation_epoch_end(self) -> None:
        loss, tokens = self.sum_over_processes(self._total.sums).tolist()
        if self.trainer.sanity_checking:
            return
        self.valid_ppl = perplexity(loss, tokens)
        self.results["valid_tokens"] = int(tokens)
        if loop_state.is_fitting(self.trainer):
            check_perplexity("validation", self.valid_ppl, self.progress.step)
        position = {"step": self.progress.step, "tokens": self.progress.tokens, "seconds": self.training_seconds}
        self.progress.curve.append({**position, "valid_ppl": self.valid_ppl})
        self._log_validation(self.valid_ppl)
        if loop_state.validation_is_scheduled(self.trainer):
            self._pass_to_schedule(self.valid_ppl)

    def _log_validation(self, valid_ppl: float) -> None:
        tag = "perplexity/valid"
        fitting = loop_state.is_fitting(self.trainer)
        self.log(tag, valid_ppl, logger=False if fitting else None, prog_bar=True, sync_dist=True, reduce_fx="max")
        if fitting:  # where `self.log` would put it at the step before
            self.log_scalars({tag: valid_ppl})
            self.trainer.logged_metrics[tag] = torch.tensor(valid_ppl)

    def _pass_to_schedule(self, valid_ppl: float) -> None:
        """The schedule answers each epoch's last validation, or each one if they take no notice of epochs."""
        if self.trainer.check_val_every_n_epoch is None:
            self.progress.answer_validation(self.recipe, valid_ppl)
            self._set_learning_rate()
        else:
            self.progress.epoch_valid_ppl = valid_ppl

    def on_validation_end(self) -> None:
        if loop_state.is_fitting(self.trainer):
            self._hold_average(False)

    def on_test_start(self) -> None:
        self._hold_average(True)
        self._total = LossTotal(self.device)

    def test_step(self, window: Window, batch_idx: int) -> None:
        self._total.read(self.model, window)

    def on_test_epoch_end(self) -> None:
        loss, tokens = self._total.sums.tolist()
        self.test_ppl = perplexity(loss, tokens)
        self.results["test_tokens"] = int(tokens)
        self.results["test_known_ppl"] = known_perplexity(loss, tokens, *self._total.unknown_sums.tolist())
        self.log("perplexity/test", self.test_ppl, sync_dist=True, reduce_fx="max")  # all have read it whole

    # Checkpoints

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.read_losses()  # so that no checkpoint follows a step that diverged
        checkpointing.save(self, checkpoint)

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoints.upgrade(checkpoint)
        checkpointing.check_vocabulary(self, checkpoint)
        self._forget_optimizer()
        if loop_state.is_fitting(self._trainer):
            checkpointing.resume(self, checkpoint)
        else:
            checkpointing.choose_validated_weights(self, checkpoint)
            self.valid_ppl = checkpoint["wordlm"]["valid_ppl"]

    @classmethod
    def load_from_checkpoint(cls, checkpoint_path: Any, *args: Any, **kwargs: Any) -> Self:
        """The module with the weights that validate. It needs no text. `config=` replaces the saved settings."""
        if not isinstance(checkpoint_path, str | os.PathLike):
            raise UserError("load_from_checkpoint reads the file twice, so it needs a path; write the file to disk")
        path = Path(checkpoint_path).expanduser()
        checkpoint = checkpoints.read_checkpoint(path)
        saved_config = checkpointing.saved_config(checkpoint, path)
        corpus = checkpointing.saved_corpus(checkpoint, path, saved_config)
        del checkpoint
        config = kwargs.pop("config", saved_config)
        with torch.random.fork_rng(devices=[]):
            parts: dict[str, Any] = {"config": config, "corpus": corpus, "model": seeded_model(config, corpus)}
            kwargs.setdefault("weights_only", True)
            module = super().load_from_checkpoint(path, *args, **parts | kwargs)
        module._may_import_optimizer = config is not saved_config
        return module


def _without_interpolations(hyperparameters: dict[str, Any]) -> dict[str, Any]:
    """Lightning's loggers pass them through OmegaConf, which would read a path's `${` as its own syntax."""
    return {key: v.replace("${", r"\${") if isinstance(v, str) else v for key, v in hyperparameters.items()}
