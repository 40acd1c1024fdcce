"""The callback that a `LanguageModelModule` brings to its Trainer, to keep its ledger and apply its recipe.

This logic is in a callback so that a subclass of the module can override any hook without calling `super()`. The same
goes for evaluation.py.
"""

import math
from collections.abc import Iterable
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import BatchSizeFinder, LearningRateFinder, ModelPruning, WeightAveraging

from lm.data.batches import Window
from lm.rnn.masks import Masks
from lm.system import hardware
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import Config, Recipe
from lm.training.ledger import Ledger
from lm.training.optim.schedule import check_schedule_lasts, last_epoch
from lm.training.optim.updates import Updates
from lm.training.random_state import RandomState
from lm.training.step.runner import StepRunner
from lm.training.weights import checksum, network_of, optimized_weights

_PRECISIONS = ("32-true", "bf16-mixed", "16-mixed")
_STEPS_KEPT_WITHOUT_LOGGING = 50
_UNSUPPORTED = {
    LearningRateFinder: "sets an attribute that the recipe does not read; sweep over model.lr instead",
    BatchSizeFinder: "changes a batch size that is part of the recipe; sweep over model.batch_size instead",
    ModelPruning: "replaces weights that the backends read directly; prune the network after training instead",
}


def refuse_unsupported(callbacks: Iterable[Callback], recipe: Recipe) -> None:
    """Raises a `UserError` for those of Lightning's callbacks that cannot work with this module."""
    for callback in callbacks:
        for kind, reason in _UNSUPPORTED.items():
            if isinstance(callback, kind):
                raise UserError(f"{kind.__name__} {reason}")
        if isinstance(callback, WeightAveraging) and recipe.average != "none":
            raise UserError(
                f"{type(callback).__name__} and the recipe both average the weights; use model.average=none"
            )


class Keeper(Callback):
    """Runs before the user's callbacks, so that they read figures that are up to date."""

    def __init__(self, config: Config, ledger: Ledger, updates: Updates) -> None:
        self._config = config
        self._ledger = ledger
        self._updates = updates

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        others = [callback for callback in loop_state.callbacks_of(trainer) if callback is not self]
        loop_state.set_callbacks(trainer, [self, *others])
        self._ledger.attached_trainer = trainer


class TrainingKeeper(Keeper):
    """Counts windows, steps and epochs, and has the recipe's schedule and average follow them."""

    def __init__(self, config: Config, ledger: Ledger, updates: Updates, runner: StepRunner) -> None:
        super().__init__(config, ledger, updates)
        self._runner = runner
        self._may_skip_clipping = False  # whether a step can pass without `Updates.clip_and_decay`

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        super().setup(trainer, module, stage)
        if trainer.precision not in _PRECISIONS:
            raise UserError(f"the weights stay in float32, so precision={trainer.precision} cannot be; use bf16-mixed")
        if trainer.strategy.root_device.type == "mps":  # a Trainer's own choice on a Mac
            raise hardware.no_mac_gpu('Trainer(accelerator="cpu")')
        if trainer.strategy.root_device.type == "cuda":
            # Testing runs without TF32, so that its result matches the `evaluate` command's.
            hardware.set_tf32(self._config.tf32 and stage not in ("test", "predict"))
        if stage != "fit":
            return
        network_of(module).use_masks(Masks(trainer.global_rank, trainer.world_size))
        if trainer.global_step == 0 and self._ledger.progress.total_windows > 0:  # a new Trainer for trained weights
            self._ledger.start_afresh()
            self._updates.forget_optimizer()

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._updates.restore_groups(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        ledger = self._ledger
        if math.isinf(trainer.num_training_batches):
            raise UserError("the schedule needs the number of windows in an epoch; give the loader a __len__")
        if loop_state.loss_scaler(trainer) and any(each.defaults.get("fused") for each in trainer.optimizers):
            raise UserError("with 16-mixed, a fused optimizer's gradients cannot be clipped; drop its `fused` argument")
        if self._updates.follows_schedule(trainer):
            epoch_steps = math.ceil(ledger.windows / trainer.accumulate_grad_batches)
            check_schedule_lasts(ledger.recipe, trainer.max_epochs, trainer.max_steps, epoch_steps)
        has_own_clipping = self._runner.overrides(module, "configure_gradient_clipping")
        self._may_skip_clipping = has_own_clipping or not module.automatic_optimization
        self._updates.hold_average(False)
        self._updates.set_rate(ledger)
        for weight, gradient in zip(optimized_weights(trainer), ledger.resumed_gradients, strict=False):
            weight.grad = None if gradient is None else gradient.to(weight.device)
        ledger.resumed_gradients = []
        ledger.start_clock()
        self._runner.release(module)  # a `fit` that raised an error has not

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._prepare_to_train(module)
        if self._ledger.progress.window > 0:  # a second `fit` goes on from the next epoch, if the first was cut short
            self._close_epoch()

    def _prepare_to_train(self, module: LightningModule) -> None:
        """Puts back the weights that train, and the random state that training stopped at."""
        self._updates.hold_average(False)
        if self._ledger.random_state is not None:
            self._ledger.random_state.restore(module.device, self._config.generator_seed)
            self._ledger.random_state = None

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, window: Window, index: int) -> None:
        if not isinstance(window, Window):
            raise UserError(f"a batch is a {type(window).__name__}; give windows, as lm.training.TextDataModule does")
        self._prepare_to_train(module)
        self._updates.adopt_new_weights(module)
        self._ledger.steps.begin_window(*window.sizes(trainer.world_size))
        self._ledger.progress.has_own_loss = True  # until wordlm's `training_step` runs
        self._updates.begin_window(self._ledger)
        self._runner.begin_window(module, window, starts_epoch=index == 0)

    def on_before_optimizer_step(
        self, trainer: Trainer, module: LightningModule, optimizer: torch.optim.Optimizer
    ) -> None:
        self._updates.begin_step(self._ledger)
        if self._may_skip_clipping:
            self._updates.decay(optimizer)

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, _: Any, window: Window, index: int) -> None:
        ledger = self._ledger
        ledger.progress.tokens += ledger.steps.windows[-1].tokens
        ledger.progress.window = index + 1
        ledger.progress.total_windows += 1
        ledger.figures = None
        if trainer.global_step != ledger.progress.step:
            self._finish_step(trainer, module)

    def _finish_step(self, trainer: Trainer, module: LightningModule) -> None:
        ledger = self._ledger
        previous_step = ledger.progress.step  # two optimizers take two steps
        ledger.progress.step = trainer.global_step
        ledger.steps.add_step(trainer.global_step, *self._updates.end_step(ledger))
        if module.automatic_optimization:  # now, so that the next forward pass has their memory
            for weight in optimized_weights(trainer):
                weight.grad = None
        self._updates.set_rate(ledger)
        if ledger.recipe.cuts and ledger.epochs_done >= last_epoch(ledger.recipe, ledger.epochs):
            trainer.should_stop = True
        if self._is_log_point(trainer, previous_step):
            ledger.make_log_point()
        elif not module.on_gpu or ledger.epoch_finished:
            ledger.read_losses()

    def _is_log_point(self, trainer: Trainer, previous_step: int) -> bool:
        progress = self._ledger.progress
        ends_last_epoch = self._ledger.epoch_finished and progress.epoch + 1 == trainer.max_epochs
        if ends_last_epoch or 0 <= trainer.max_steps <= progress.step:
            return True
        validates_next = self._ledger.epoch_finished or loop_state.validation_is_scheduled(trainer)
        # The monitored metric may be a training metric, which must be logged before the validation.
        if validates_next and not self._ledger.monitor.is_default:
            return True
        interval: int = trainer.log_every_n_steps or _STEPS_KEPT_WITHOUT_LOGGING  # type: ignore[attr-defined]
        return progress.step // interval > previous_step // interval

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._updates.catch_up_all()
        self._updates.hold_average(False)
        if self._ledger.epoch_finished:
            self._close_epoch()

    def _close_epoch(self) -> None:
        self._ledger.close_epoch()
        self._updates.set_rate(self._ledger)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        ledger = self._ledger
        ledger.stop_clock()
        ledger.random_state = ledger.random_state or RandomState.of(module.device)
        self._runner.release(module)
        self._updates.hold_average(True)

    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._updates.catch_up_all()  # in place, so also in the tensors that the checkpoint already has

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._updates.catch_up_all()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._updates.hold_average(True)  # a resumed run may have had nothing left to train
        if self._ledger.figures is not None and self._ledger.validated_checksum != checksum(module):
            self._ledger.figures = None  # a callback, such as StochasticWeightAveraging, has put in other weights
