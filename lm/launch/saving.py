"""Writes a run's checkpoints, and ends an interrupted run once it is saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from lm.cluster.signals import Interrupted
from lm.launch.loop_control import SaveTriggers
from lm.launch.remeasuring import Validation
from lm.runs.checkpoints import RECORD_IN_CHECKPOINT, read_checkpoint
from lm.runs.experiment import CHANGES
from lm.runs.figures import is_blown_up
from lm.runs.folder import RunFolder
from lm.runs.monitor import MONITORED
from lm.tracking.loggers.relay import Relay
from lm.training import LanguageModelModule, loop_state
from lm.training.built_in_callback import BuiltInCallback
from lm.training.weights import checksum


@dataclass(frozen=True)
class BestWeights:
    """Holds weights together with their own figures, so that results.json cannot mislabel them."""

    figures: dict[str, float]
    state_dict: dict[str, Tensor]
    step: int

    @classmethod
    def read(cls, path: Path, validation: Validation) -> "BestWeights | None":
        """Reads best.ckpt. Returns None if the run stopped before a validation was due, so that none is the best."""
        checkpoint = read_checkpoint(path)
        progress = checkpoint["wordlm"]["progress"]
        if progress["best_monitored"] is None:
            return None
        weights = checkpoint["state_dict"]
        if validation.differs_from(checkpoint):
            return cls(validation.figures_of(weights), weights, progress["step"])
        return cls(checkpoint["wordlm"]["figures"], weights, progress["step"])


class RunCheckpoints(Checkpoint, BuiltInCallback):
    """Writes last.ckpt and best.ckpt. Lightning runs a `Checkpoint` after the other callbacks.

    With `write` false the best weights are kept in memory, and no file changes.
    """

    def __init__(self, triggers: SaveTriggers, run: RunFolder, on_save: Callable[[], None], write: bool) -> None:
        self._triggers = triggers
        self._run = run
        self._folder = run.checkpoints
        self._on_save = on_save
        self._write = write
        self._unwritten_best: BestWeights | None = None
        self.relays: Sequence[Relay] = ()  # of the run's loggers, once they are open

    def best(self, validation: Validation) -> BestWeights | None:
        path = self._folder / "best.ckpt"
        if self._unwritten_best is None and path.exists():
            return BestWeights.read(path, validation)
        return self._unwritten_best

    def enter_first_weights(self, trainer: Trainer, module: LanguageModelModule) -> None:
        """Saves the initial weights as the best so far, if their validation gave a usable value."""
        if MONITORED in (module.figures or {}) and not is_blown_up(module.valid_ppl, module.model.vocab_size):
            self._save_best(trainer, module)

    def on_save_checkpoint(self, trainer: Trainer, module: LanguageModelModule, checkpoint: dict[str, Any]) -> None:
        results = self._run.results
        checkpoint[RECORD_IN_CHECKPOINT] = {key: results[key] for key in ("settings", CHANGES) if key in results}

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if self._is_due(module) and not loop_state.validation_is_scheduled(trainer):  # or after that validation
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or module.figures is None:
            return
        best = module.progress.best_monitored
        if not loop_state.validation_is_scheduled(trainer):
            # The validation at a stop does not compete: a run that goes on from there must equal an unbroken one.
            if best is None and self._write:
                trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)
            return
        # A callback such as WeightAveraging validates other weights than those that the module has by now.
        has_validated_weights = module.ledger.validated_checksum == checksum(module)
        cost = module.config.monitored.cost
        is_better = MONITORED in module.figures and (best is None or cost(module.figures[MONITORED]) < cost(best))
        if has_validated_weights and is_better:
            self._save_best(trainer, module)
        if self._is_due(module):
            self._save_last(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._save_last(trainer)

    def _is_due(self, module: LanguageModelModule) -> bool:
        return bool(self._triggers.save_due or self._triggers.signal) and not module.ledger.epoch_finished

    def _save_best(self, trainer: Trainer, module: LanguageModelModule) -> None:
        assert module.figures is not None
        module.progress.best_monitored = module.figures[MONITORED]
        if self._write:
            trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)
        elif module.recipe.keep == "best" and trainer.is_global_zero:
            copies = {name: weight.to("cpu", copy=True) for name, weight in module.state_dict().items()}
            self._unwritten_best = BestWeights(module.figures, copies, module.progress.step)

    def _save_last(self, trainer: Trainer) -> None:
        for relay in self.relays:  # curves should reach at least as far as the checkpoint
            relay.logger.save()
            relay.catch_up()
        if self._write:
            trainer.save_checkpoint(self._folder / "last.ckpt", weights_only=False)
        self._triggers.saved()
        self._on_save()
        if self._triggers.signal:
            raise Interrupted(self._triggers.signal)
