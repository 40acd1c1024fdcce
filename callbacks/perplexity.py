"""Training loss, perplexities and the learning rate."""

import logging
from typing import Any

from pytorch_lightning import Callback, Trainer

from lm.model.perplexity import perplexity

log = logging.getLogger("wordlm")


class Perplexity(Callback):
    """Each training point is the token-weighted mean over the steps since the one before."""

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if module.log_due:
            tokens = sum(step.tokens for step in module.recent)
            total = sum(loss * step.tokens for loss, step in zip(module.recent_losses, module.recent, strict=True))
            module.record(
                {
                    "loss/train": total / tokens,
                    "perplexity/train": perplexity(total, tokens),
                    "lr": module.recent[-1].lr,
                }
            )

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        if trainer.sanity_checking:
            return
        module.record({"perplexity/valid": module.valid_ppl})
        estimate = " (sampled estimate)" if module.objective.sampler is not None else ""
        log.info(
            f"Epoch {module.progress.epoch + 1}, step {module.progress.step}: "
            f"train perplexity {module.train_ppl:.5g}{estimate}, valid {module.valid_ppl:.5g}, "
            f"{module.results.get('words_per_sec', 0):,.0f} words/s, {module.seconds:.0f} s"
        )
