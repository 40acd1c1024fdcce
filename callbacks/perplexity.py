"""Logs the training loss, its perplexity and the learning rate, and prints a line for each validation."""

import math
from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.model.perplexity import perplexity
from lm.runs.folder import log
from lm.training import LanguageModelModule


class Perplexity(Callback):
    """Logs the training loss and its perplexity, from the token-weighted mean over the steps since the last point."""

    reads_weights_between_steps = False

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.log_due:
            return
        tokens = sum(step.tokens for step in module.recent)
        total = sum(loss * step.tokens for loss, step in zip(module.recent_losses, module.recent, strict=True))
        metrics = {}
        if not math.isnan(total):  # it is NaN if a subclass computes its own loss
            metrics = {"loss/train": total / tokens, "perplexity/train": perplexity(total, tokens)}
        module.log_scalars({**metrics, "lr": module.recent[-1].lr})

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or module.valid_ppl is None:
            return
        figures = []
        if module.train_ppl is not None:
            estimate = " (sampled estimate)" if module.objective.sampler is not None else ""
            figures.append(f"train perplexity {module.train_ppl:.5g}{estimate}")
        figures.append(f"valid {module.valid_ppl:.5g}")
        if "words_per_sec" in module.results:
            figures.append(f"{module.results['words_per_sec']:,.0f} words/s")
        figures.append(f"{module.ledger.seconds:.0f} s")
        log.info(f"Epoch {module.progress.begun_epochs}, step {module.progress.step}: {', '.join(figures)}")
