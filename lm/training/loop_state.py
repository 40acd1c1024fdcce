"""All that wordlm knows of the inside of Lightning's fit loop.

Lightning's own counters depend on the hook in which a checkpoint was saved: an epoch that was cut short counts as
whole, and a validation that was due is skipped. So they are written afresh from the run's position on resuming.
"""

from typing import Any

import torch
from pytorch_lightning import Callback, Trainer
from pytorch_lightning.trainer.states import TrainerFn

from lm.training.optim.schedule import TrainingProgress


def callbacks_of(trainer: Trainer) -> list[Callback]:
    callbacks: list[Callback] = trainer.callbacks  # type: ignore[attr-defined]
    return callbacks


def set_callbacks(trainer: Trainer, callbacks: list[Callback]) -> None:
    trainer.callbacks = callbacks  # type: ignore[attr-defined]


def set_max_steps(trainer: Trainer, steps: int) -> None:
    trainer.fit_loop.epoch_loop.max_steps = steps


def loss_scaler(trainer: Trainer) -> torch.amp.GradScaler | None:
    """Returns the scaler of `16-mixed`, or None for the other precisions."""
    return getattr(trainer.precision_plugin, "scaler", None)


def is_fitting(trainer: Trainer | None) -> bool:
    return trainer is not None and trainer.state.fn == TrainerFn.FITTING


def validation_is_scheduled(trainer: Trainer) -> bool:
    """Whether a run that went on would validate after this batch. Lightning also validates when told to stop."""
    if not is_fitting(trainer) or trainer.sanity_checking or not trainer.enable_validation:
        return False
    if trainer.val_check_batch is None:  # by the clock
        return trainer.validating and not trainer.should_stop
    if trainer.check_val_every_n_epoch is None:
        return (trainer.fit_loop.total_batch_idx + 1) % trainer.val_check_batch == 0
    epoch_validates = (trainer.current_epoch + 1) % trainer.check_val_every_n_epoch == 0
    return epoch_validates and (trainer.fit_loop.batch_idx + 1) % trainer.val_check_batch == 0


def fit_loop_state(progress: TrainingProgress, validated: bool) -> dict[str, Any]:
    """Builds a checkpoint's `loops["fit_loop"]`. Unless `validated`, a validation that is due here comes first."""
    begun_validations = 1 if progress.window > 0 and not validated else 0
    epochs = _counts(progress.begun_epochs, progress.epoch)
    steps = {"ready": progress.step, "completed": progress.step}
    return {
        "state_dict": {"combined_loader": [{"window": progress.window}]},
        "epoch_progress": {"total": epochs, "current": epochs},
        "epoch_loop.state_dict": {"_batches_that_stepped": progress.step},
        "epoch_loop.batch_progress": {
            "total": _counts(progress.total_windows, progress.total_windows),
            "current": _counts(progress.window, progress.window),
            "is_last_batch": False,
        },
        "epoch_loop.automatic_optimization.optim_progress": {
            "optimizer": {"step": {"total": steps, "current": {}}, "zero_grad": {"total": {}, "current": {}}}
        },
        "epoch_loop.manual_optimization.optim_step_progress": {"total": steps, "current": {}},
        "epoch_loop.val_loop.batch_progress": {
            "total": _counts(begun_validations, 0),
            "current": _counts(0, 0),
            "is_last_batch": False,
        },
    }


def _counts(begun: int, finished: int) -> dict[str, int]:
    return {"ready": begun, "started": begun, "processed": finished, "completed": finished}


def align_logging_step(trainer: Trainer) -> None:
    """Corrects the step that Lightning logs at. A resumed loop can count a turn without a batch as a step."""
    trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
