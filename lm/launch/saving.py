"""Writes a run's checkpoints, and ends an interrupted run once it is saved."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import Checkpoint
from torch import Tensor

from lm.cluster.signals import Interrupted
from lm.launch.loop_control import Pacer
from lm.runs.checkpoints import read_checkpoint
from lm.tracking.loggers.relay import Relay
from lm.training import LanguageModelModule, loop_state
from lm.training.weights import checksum


@dataclass(frozen=True)
class BestWeights:
    """Holds weights together with their own perplexity, so that results.json cannot mislabel them."""

    valid_ppl: float
    state_dict: dict[str, Tensor]

    @classmethod
    def read(cls, path: Path) -> "BestWeights | None":
        """Reads best.ckpt. Returns None if the run stopped before a validation was due, so that none is the best."""
        checkpoint = read_checkpoint(path)
        if checkpoint["wordlm"]["progress"]["best_valid_ppl"] is None:
            return None
        return cls(checkpoint["wordlm"]["valid_ppl"], checkpoint["state_dict"])


class RunCheckpoints(Checkpoint):
    """Writes last.ckpt and best.ckpt. Lightning runs a `Checkpoint` after the other callbacks.

    With `write` false the best weights are kept in memory, and no file changes.
    """

    reads_weights_between_steps = False

    def __init__(self, pacer: Pacer, folder: Path, on_save: Callable[[], None], write: bool) -> None:
        self._pacer = pacer
        self._folder = folder
        self._on_save = on_save
        self._write = write
        self._unwritten_best: BestWeights | None = None
        self.relays: Sequence[Relay] = ()  # of the run's loggers, once they are open

    def best(self) -> BestWeights | None:
        path = self._folder / "best.ckpt"
        if self._unwritten_best is None and path.exists():
            return BestWeights.read(path)
        return self._unwritten_best

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if self._is_due(module) and not loop_state.validation_is_scheduled(trainer):  # or after that validation
            self._save_last(trainer)

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or module.valid_ppl is None:
            return
        lowest = module.progress.best_valid_ppl
        if not loop_state.validation_is_scheduled(trainer):
            # The validation at a stop does not compete: a run that goes on from there must equal an unbroken one.
            if lowest is None and self._write:
                trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)
            return
        # A callback such as WeightAveraging validates other weights than those that the module has by now.
        has_validated_weights = module.ledger.validated_checksum == checksum(module)
        if has_validated_weights and (lowest is None or module.valid_ppl < lowest):
            module.progress.best_valid_ppl = module.valid_ppl
            self._save_best(trainer, module, module.valid_ppl)
        if self._is_due(module):
            self._save_last(trainer)

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._save_last(trainer)

    def _is_due(self, module: LanguageModelModule) -> bool:
        return bool(self._pacer.save_due or self._pacer.signal) and not module.ledger.epoch_finished

    def _save_best(self, trainer: Trainer, module: LanguageModelModule, valid_ppl: float) -> None:
        if self._write:
            trainer.save_checkpoint(self._folder / "best.ckpt", weights_only=True)
        elif module.recipe.keep == "best" and trainer.is_global_zero:
            copies = {name: weight.to("cpu", copy=True) for name, weight in module.state_dict().items()}
            self._unwritten_best = BestWeights(valid_ppl, copies)

    def _save_last(self, trainer: Trainer) -> None:
        for relay in self.relays:  # curves should reach at least as far as the checkpoint
            relay.logger.save()
            relay.catch_up()
        if self._write:
            trainer.save_checkpoint(self._folder / "last.ckpt", weights_only=False)
        self._pacer.saved()
        self._on_save()
        if self._pacer.signal:
            raise Interrupted(self._pacer.signal)
