"""Turns the `trainer` section into a plain Lightning Trainer."""

import contextlib
import math
import os
import signal
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, Trainer
from pytorch_lightning.callbacks import Checkpoint, ProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.utilities.exceptions import MisconfigurationException, SIGTERMException

from lm.cluster.signals import Interrupted
from lm.launch.loop_control import LogAtLastStep, ProcessTimer, ValidateAtEpochEnd
from lm.system.errors import UserError
from lm.training import Config, TextDataModule
from lm.training.optim.schedule import check_schedule_lasts, schedule_epochs
from lm.training.trainer_options import TrainerOptions, portion

_INTERVAL_KEYS = ("trainer.val_check_interval", "trainer.check_val_every_n_epoch")


def loop_arguments(config: Config, data: TextDataModule) -> dict[str, Any]:
    """Returns the Trainer's limits and intervals, and refuses those that this text or schedule cannot meet."""
    recipe = config.model
    options = config.trainer
    max_epochs = options.max_epochs or recipe.epochs
    max_steps = step_limit(config, data)
    all_windows = data.epochs.count(0)
    windows = portion(options.limit_train_batches, all_windows)
    check_schedule_lasts(recipe, max_epochs, max_steps, math.ceil(windows / options.accumulate_grad_batches))

    interval = options.val_check_interval
    every_n_epochs = options.check_val_every_n_epoch
    if not isinstance(interval, int | str):
        every_n_epochs = every_n_epochs or 1  # Lightning would count on in lengths of the present epoch
    if isinstance(interval, int) and every_n_epochs is not None and options.limit_val_batches != 0:
        shortest = _shortest_epoch(options, data, max_epochs)
        is_new = config.resume is None or not config.given_keys.isdisjoint(_INTERVAL_KEYS)
        if interval > shortest and is_new:
            raise UserError(
                f"trainer.val_check_interval={interval} is more than the {shortest} windows of an epoch; "
                "lower it, or count across epochs with trainer.check_val_every_n_epoch=null"
            )
        interval = min(interval, shortest)
    return {
        "max_epochs": max_epochs,
        "max_steps": max_steps,
        "accumulate_grad_batches": options.accumulate_grad_batches,
        "log_every_n_steps": options.log_every_n_steps,
        "val_check_interval": interval,
        "check_val_every_n_epoch": every_n_epochs,
        "num_sanity_val_steps": options.num_sanity_val_steps,
        # Lightning refuses a fraction that leaves less than one window.
        "limit_train_batches": 1 if windows == 1 else options.limit_train_batches,
        "limit_val_batches": portion(options.limit_val_batches, len(data.val_dataloader())),
        "limit_test_batches": portion(options.limit_test_batches, len(data.test_dataloader())),
    }


def step_limit(config: Config, data: TextDataModule) -> int:
    """Returns the Trainer's `max_steps`: the user's limit, or the step at which `model.cuts` end the schedule."""
    options = config.trainer
    given = options.max_steps or -1
    cuts = config.model.cuts
    if not cuts:
        return given
    end = cuts[-1][1]
    if end > schedule_epochs(config.model, options.max_epochs):
        raise UserError(f"model.cuts ends at epoch {end:g}, after the run's last; raise model.epochs, or drop the cuts")
    steps = 0
    for epoch in range(math.ceil(end)):
        windows = portion(options.limit_train_batches, data.epochs.count(epoch))
        steps += math.ceil(round(min(1, end - epoch) * windows, 6) / options.accumulate_grad_batches)
    return steps if given < 0 else min(steps, given)


def _shortest_epoch(options: TrainerOptions, data: TextDataModule, max_epochs: int) -> int:
    recipe = data.config.model
    epochs = max(max_epochs, recipe.epochs) if recipe.vary_bptt else 1
    return min(portion(options.limit_train_batches, data.epochs.count(epoch)) for epoch in range(epochs))


def leading_callbacks(options: TrainerOptions, loop: dict[str, Any]) -> list[Callback]:
    """Returns the callbacks that give `max_time` and `val_check_interval` the meaning of docs/reference/training.md."""
    callbacks: list[Callback] = [LogAtLastStep()]
    if options.seconds:
        callbacks.append(ProcessTimer(timedelta(seconds=options.seconds), verbose=False))
    if loop["val_check_interval"] is not None and loop["check_val_every_n_epoch"] is not None:
        callbacks.append(ValidateAtEpochEnd())
    return callbacks


def build_trainer(
    options: TrainerOptions,
    loop: dict[str, Any],
    folder: Path | None,
    callbacks: Sequence[Callback],
    loggers: Sequence[Logger] = (),
    checkpoint_io: CheckpointIO | None = None,
    may_have_unused_weights: bool = False,
) -> Trainer:
    if not options.enable_progress_bar:
        callbacks = [callback for callback in callbacks if not isinstance(callback, ProgressBar)]
    plugins: list[Any] = [] if checkpoint_io is None else [checkpoint_io]
    if "LOCAL_WORLD_SIZE" not in os.environ:  # torchrun's
        plugins.append(LightningEnvironment())  # Lightning's reading of Slurm takes any job for one of `srun`
    strategy: DDPStrategy | str = "auto"
    if options.distributed:
        strategy = DDPStrategy(broadcast_buffers=False, find_unused_parameters=may_have_unused_weights)
    arguments: dict[str, Any] = {
        "accelerator": options.device_type,
        "devices": options.devices if isinstance(options.devices, list) else options.processes,
        "num_nodes": options.world_size // options.processes,
        "strategy": strategy,
        "precision": options.precision_name,
        "logger": list(loggers),
        "callbacks": list(callbacks),
        "plugins": plugins,
        "default_root_dir": folder,
        # These two would add callbacks of Lightning's choosing.
        "enable_checkpointing": any(isinstance(callback, Checkpoint) for callback in callbacks),
        "enable_progress_bar": any(isinstance(callback, ProgressBar) for callback in callbacks),
        "enable_model_summary": False,
        "inference_mode": False,
    }
    try:
        return Trainer(**arguments | loop | options.passed_on)
    except Exception as error:  # its checks raise many kinds
        raise UserError(f"Lightning refuses the trainer section: {error}") from error


@contextlib.contextmanager
def own_errors() -> Iterator[None]:
    """Raises the interruption that Lightning has turned into an exit, of status 0 for SIGTERM and 1 for Ctrl-C."""
    try:
        yield
    except SIGTERMException:
        raise Interrupted(signal.SIGTERM) from None
    except SystemExit as stop:
        if isinstance(stop.__context__, KeyboardInterrupt):
            raise stop.__context__ from None
        raise
    except MisconfigurationException as error:
        raise UserError(f"Lightning refuses the configuration: {error}") from error
