"""Validates on a part of the validation text within a long epoch, so that a curve appears within minutes."""

import itertools
import time
from typing import Any

from pytorch_lightning import Trainer

from lm.data.config import VALID_PART
from lm.model.totals import Sums, evaluating, total_of
from lm.runs.figures import is_blown_up
from lm.runs.folder import log
from lm.runs.monitor import tag_of
from lm.system import hardware
from lm.system.fields import Count
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback
from lm.training.loaders import validation_windows
from lm.training.weights import network_of


class PartialValidation(BuiltInCallback):
    """Logs perplexity/valid_part, measured on the first `windows` validation windows. It does not affect training.

    It is skipped if the training text is shorter than twice `every_n_tokens`. It is also skipped if the Trainer already
    validates within an epoch.
    """

    def __init__(self, every_n_tokens: int = 2_000_000, windows: int = 5) -> None:
        self._interval = convert(Count, every_n_tokens, "every_n_tokens")
        self._windows = convert(Count, windows, "windows")
        self._intervals_done = 0

    def is_needed(self, trainer: Trainer, module: LanguageModelModule) -> bool:
        is_long = len(module.corpus.ids["train"]) >= 2 * self._interval
        validates_within_epochs = trainer.val_check_batch != trainer.num_training_batches
        return is_long and trainer.enable_validation and not validates_within_epochs

    def on_train_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._intervals_done = module.progress.tokens // self._interval

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        intervals = module.progress.tokens // self._interval
        if intervals == self._intervals_done or module.is_within_step:
            return
        self._intervals_done = intervals
        if self.is_needed(trainer, module):
            hardware.synchronize(module.device)
            start = time.perf_counter()
            self._report(module, self._validate(trainer, module))
            module.ledger.seconds_in_partial_validations += time.perf_counter() - start

    def _validate(self, trainer: Trainer, module: LanguageModelModule) -> Sums:
        module.ledger.read_losses()  # This raises an error if the run has diverged.
        text = module.corpus.text("valid")
        windows = validation_windows(text, module.config.data.by_line, trainer.global_rank, trainer.world_size)
        network = network_of(module)
        with module.validated_weights(), evaluating(network):
            own = total_of(network, itertools.islice(windows, self._windows))
        return Sums(*module.ledger.sum_over_processes(own).tolist())

    def _report(self, module: LanguageModelModule, sums: Sums) -> None:
        if not is_blown_up(sums.ppl, module.model.vocab_size):
            module.log_scalars({tag_of(name): value for name, value in sums.figures(VALID_PART).items()})
        progress = module.progress
        position = f"Epoch {progress.begun_epochs}, step {progress.step}"
        log.info(f"{position}: perplexity {sums.ppl:.5g} on a part of validation ({sums.tokens:,.0f} tokens)")
