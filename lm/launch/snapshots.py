"""Saves models at the counts of tokens that `snapshots=` names. Taking them changes nothing in the run."""

import itertools
import math
import shutil
from pathlib import Path
from typing import Any

from pytorch_lightning import Trainer

from lm.runs import model_folder
from lm.runs.folder import log
from lm.system.errors import UserError
from lm.training import Config, LanguageModelModule, TextDataModule
from lm.training.built_in_callback import BuiltInCallback
from lm.training.trainer_options import portion

_HIGHEST_POWER = 12  # `log` goes no further
_CHECKPOINT_COPIES = 9  # of the weights: last.ckpt with AdamW's state, twice while it is replaced, and the best


def counts_of(config: Config, data: TextDataModule) -> list[int]:
    """Returns the counts of tokens in order. `log` starts at one step's tokens, since a step is the least there is."""
    if config.snapshots != "log":
        return sorted(set(config.snapshots or []))
    counts = (digit * 10**power for power, digit in itertools.product(range(_HIGHEST_POWER + 1), (1, 2, 5)))
    return [count for count in counts if count >= _step_tokens(data)]


def _step_tokens(data: TextDataModule) -> int:
    return data.epochs.window_tokens * data.config.trainer.accumulate_grad_batches


def check_snapshots(module: LanguageModelModule, data: TextDataModule, loop: dict[str, Any], run: Path) -> list[str]:
    """Refuses a run whose snapshots the disk cannot hold. Returns a note on any that the run is too short for."""
    config = module.config
    epoch_tokens = data.epochs.tokens_in(0, portion(config.trainer.limit_train_batches, data.epochs.count(0)))
    limits = [loop["max_epochs"] * epoch_tokens, loop["max_steps"] * _step_tokens(data)]
    tokens = min((limit for limit in limits if limit > 0), default=math.inf)
    counts = counts_of(config, data)
    to_come = [count for count in counts if count <= tokens and count not in model_folder.snapshots_of(run)]

    weights = sum(weight.nbytes for weight in model_folder.distinct_weights(module.model).values())
    words = sum(len(word.encode()) + 1 for word in module.corpus.vocabulary.words)
    needed = len(to_come) * (weights + words) + _CHECKPOINT_COPIES * weights
    free = shutil.disk_usage(next(folder for folder in (run, *run.absolute().parents) if folder.exists())).free
    if to_come and needed > free:
        raise UserError(
            f"{len(to_come)} snapshots and the checkpoints need {needed / 2**20:,.0f} MiB, and the disk has "
            f"{free / 2**20:,.0f}; ask for fewer snapshots, or give a hydra.run.dir with room"
        )
    beyond = [count for count in counts if count > tokens and config.snapshots != "log"]
    return [f"The run ends at about {tokens:,} tokens, before its snapshot at {beyond[0]:,}."] if beyond else []


class Snapshots(BuiltInCallback):
    """Runs before the checkpoints are written, so that a checkpoint never lacks a snapshot that came before it."""

    def __init__(self, counts: list[int], run: Path) -> None:
        self._counts = counts
        self._run = run

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        """Removes the snapshots that a killed run took after its last checkpoint, since it goes on from there."""
        if trainer.is_global_zero:
            for count, folder in model_folder.snapshots_of(self._run).items():
                if count > module.progress.tokens and count in self._counts:
                    shutil.rmtree(folder)
        self._counts = [count for count in self._counts if count > module.progress.tokens]

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        while self._counts and self._counts[0] <= module.progress.tokens and not module.is_within_step:
            count = self._counts.pop(0)
            module.ledger.read_losses()  # so that none follows a step that diverged
            if trainer.is_global_zero:
                module.save_model(self._run / model_folder.SNAPSHOTS / str(count))
                log.info(f"Snapshot {count} has {module.progress.tokens:,} tokens, at step {module.progress.step}")
