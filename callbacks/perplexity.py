"""Logs the training loss, its perplexity and the learning rate, and prints a line for each validation."""

import math
from typing import Any

from pytorch_lightning import Trainer

from lm.model.perplexity import perplexity
from lm.runs.figures import is_blown_up
from lm.runs.folder import log
from lm.runs.monitor import MONITORED, tag_of
from lm.training import LanguageModelModule
from lm.training.built_in_callback import BuiltInCallback


class Perplexity(BuiltInCallback):
    """Logs the training loss and its perplexity, from the token-weighted mean over the steps since the last point."""

    _was_off_the_chart = False

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.log_due:
            return
        loss = _recent_loss(module)
        is_off_the_chart = loss is not None and is_blown_up(perplexity(loss, 1), module.results["vocab_size"])
        metrics = {}
        if loss is not None and not is_off_the_chart:
            metrics = {"loss/train": loss, "perplexity/train": perplexity(loss, 1)}
        elif loss is not None and not self._was_off_the_chart:
            log.info(f"The loss is {loss:.3g} at step {module.progress.step}; it is not charted until it recovers")
        self._was_off_the_chart = is_off_the_chart
        module.log_scalars({**metrics, "lr": module.recent[-1].lr})

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if trainer.sanity_checking or not module.figures:
            return
        figures = []
        if module.train_ppl is not None:
            estimate = " (sampled estimate)" if module.results["train_ppl_is_estimate"] else ""
            figures.append(f"train perplexity {module.train_ppl:.5g}{estimate}")
        for name, value in module.figures.items():
            text, _, kind = name.rpartition("_")
            if kind == "ppl":
                accuracy = module.figures.get(f"{text}_accuracy")
                figures.append(f"{text} {value:.5g}" + ("" if accuracy is None else f" ({accuracy:.2%} right)"))
        if MONITORED in module.figures and module.config.monitor not in map(
            tag_of, module.figures.keys() - {MONITORED}
        ):
            figures.append(f"{module.config.monitor} {module.figures[MONITORED]:.5g}")
        if "words_per_sec" in module.results:
            figures.append(f"{module.results['words_per_sec']:,.0f} words/s")
        figures.append(f"{module.seconds:.0f} s")
        progress = module.progress
        position = f"Epoch {progress.begun_epochs}, step {progress.step}" if progress.step else "Before training"
        log.info(f"{position}: {', '.join(figures)}")


def _recent_loss(module: LanguageModelModule) -> float | None:
    """Returns the mean loss per token since the last log point, or None if a subclass computes its own loss."""
    total = sum(loss * step.counted for loss, step in zip(module.recent_losses, module.recent, strict=True))
    return None if math.isnan(total) else total / sum(step.counted for step in module.recent)
