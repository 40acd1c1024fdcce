"""Words a second, matrix work a second, and peak memory."""

import time
from typing import Any

import torch
from pytorch_lightning import Callback, Trainer

from lm.system import hardware, memory
from lm.system.schema import Natural, convert


class Throughput(Callback):
    """Times from batch to batch, logging included, leaving out warm-up and validation.

    The clock is read only where a stretch of steps ends, after waiting for the GPU.
    """

    def __init__(self, warmup_steps: int = 3) -> None:
        self._warmup_left = convert(Natural, warmup_steps, "warmup_steps")
        self._since: float | None = None
        self._words, self._seconds = 0, 0.0  # of this process's run
        self._logged = (0, 0.0)

    def on_train_batch_start(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        self._words += module.recent[-1].tokens
        self._warmup_left -= 1
        if module.log_due:
            self._lap(module)
            rate = (self._words - self._logged[0]) / (self._seconds - self._logged[1])
            self._logged = (self._words, self._seconds)
            flops = module.recipe.training_flops(module.recipe.output_words(module.model.vocab_size))
            peak = torch.cuda.max_memory_allocated(module.device) / 2**20 if module.on_gpu else memory.peak_mib()
            module.results["peak_mib"] = peak
            module.record(
                {"throughput/words_per_sec": rate, "throughput/gflops": rate * flops / 1e9, "memory/peak_mib": peak}
            )
        if self._warmup_left == 0:
            self._lap(module)  # a run that ends here has no better figure
            self._words, self._seconds, self._logged = 0, 0.0, (0, 0.0)

    def _lap(self, module: Any) -> None:
        if self._since is not None:
            hardware.synchronize(module.device)
            now = time.perf_counter()
            self._seconds, self._since = self._seconds + now - self._since, now
            if self._words:
                module.results["words_per_sec"] = self._words / self._seconds

    def on_validation_start(self, trainer: Trainer, module: Any) -> None:
        self._lap(module)
        self._since = None

    def on_train_epoch_end(self, trainer: Trainer, module: Any) -> None:
        self.on_validation_start(trainer, module)
