"""Logs words a second, the GFLOP a second of matrix products, and peak memory."""

import time
from typing import Any

import torch
from pytorch_lightning import Trainer

from lm.data.batches import Window
from lm.model.sizes import training_flops
from lm.system import hardware, memory
from lm.system.fields import Natural
from lm.system.validation import convert
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


def _clock(module: LanguageModelModule) -> float:
    return time.perf_counter() - module.ledger.seconds_in_partial_validations


class Throughput(BuiltInCallback):
    """Times training from batch to batch, including logging but leaving out warm-up and validation.

    The clock is read only where a stretch of steps ends, after waiting for the GPU.
    """

    def __init__(self, warmup_steps: int = 3) -> None:
        self._warmup_left = convert(Natural, warmup_steps, "warmup_steps")
        self._since: float | None = None
        self._count_afresh()

    def _count_afresh(self) -> None:
        self._words = 0  # counted since this process began timing, not since the run began
        self._seconds = 0.0
        self._logged_words = 0
        self._logged_seconds = 0.0

    def on_train_batch_start(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if self._since is None:
            self._since = _clock(module)

    def on_train_batch_end(
        self, trainer: Trainer, module: LanguageModelModule, outputs: Any, batch: Window, batch_idx: int
    ) -> None:
        self._words += batch.sizes(trainer.world_size)[0]
        if module.is_within_step:
            return
        if module.log_due:
            self._read_clock(module)
            self._log(module)
        self._warmup_left -= 1
        if self._warmup_left == 0:
            self._read_clock(module)  # a run that ends here reports the speed of its warm-up
            self._count_afresh()

    def _read_clock(self, module: LanguageModelModule) -> None:
        if self._since is None:
            return
        hardware.synchronize(module.device)
        now = _clock(module)
        self._seconds += now - self._since
        self._since = now
        if self._words:
            module.results["words_per_sec"] = self._words / self._seconds

    def _log(self, module: LanguageModelModule) -> None:
        rate = (self._words - self._logged_words) / (self._seconds - self._logged_seconds)
        self._logged_words = self._words
        self._logged_seconds = self._seconds
        peak = torch.cuda.max_memory_allocated(module.device) / 2**20 if module.on_gpu else memory.peak_mib()
        module.results["peak_mib"] = peak
        figures = {"throughput/words_per_sec": rate}
        if not module.recipe.own_parts:  # whose products cannot be counted
            flops_per_word = training_flops(module.model, module.recipe.output_words(module.model.vocab_size))
            figures["throughput/gflops"] = rate * flops_per_word / 1e9
        module.log_scalars(figures | {"memory/peak_mib": peak})

    def _stop_clock(self, module: LanguageModelModule) -> None:
        self._read_clock(module)
        self._since = None

    def on_validation_start(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._stop_clock(module)

    def on_train_epoch_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        self._stop_clock(module)
