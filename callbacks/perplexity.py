"""Logs the training loss, its perplexity and the learning rate, and prints a line for each validation."""

from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.model.perplexity import perplexity
from lm.runs.folder import log
from lm.training import LanguageModelModule


class Perplexity(Callback):
    """Logs the training loss and its perplexity, from the token-weighted mean over the steps since the last point."""

    reads_weights_between_steps = False
    _was_off_the_chart = False

    def on_train_batch_end(self, trainer: Trainer, module: LanguageModelModule, *_: Any) -> None:
        if not module.log_due:
            return
        loss = module.ledger.recent_loss
        is_off_the_chart = module.ledger.is_off_the_chart
        metrics = {}
        if loss is not None and not is_off_the_chart:
            metrics = {"loss/train": loss, "perplexity/train": perplexity(loss, 1)}
        elif loss is not None and not self._was_off_the_chart:
            log.info(f"The loss is {loss:.3g} at step {module.progress.step}; it is not charted until it recovers")
        self._was_off_the_chart = is_off_the_chart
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
