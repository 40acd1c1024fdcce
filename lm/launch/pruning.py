"""Ends a search's trial that has fallen behind the others."""

from collections.abc import Callable, Mapping

from pytorch_lightning import Trainer

from lm.cluster.signals import Pruned
from lm.runs.monitor import MONITORED
from lm.training import LanguageModelModule, loop_state
from lm.training.built_in_callback import BuiltInCallback

# Takes the percentage of the run that is done and the validation metrics, and returns whether to prune the run.
Judge = Callable[[int, Mapping[str, float]], bool]


class Pruning(BuiltInCallback):
    """Asks the judge after each validation whether to prune. Every process runs this callback, so all stop together."""

    def __init__(self, judge: Judge | None) -> None:
        self._judge = judge

    def on_validation_end(self, trainer: Trainer, module: LanguageModelModule) -> None:
        if not loop_state.validation_is_scheduled(trainer):
            return
        if trainer.strategy.broadcast(trainer.is_global_zero and self._is_behind(trainer, module)):
            raise Pruned

    def _is_behind(self, trainer: Trainer, module: LanguageModelModule) -> bool:
        figures = dict(module.figures or {})
        if self._judge is None or MONITORED not in figures:
            return False
        if "valid_ppl" in figures and (measure := module.corpus.measures.get("valid")):
            figures["valid_bits_per_byte"] = measure.bits_per_byte(figures["valid_ppl"])
        share = module.ledger.epochs_done / module.ledger.epochs
        if trainer.max_steps > 0:
            share = max(share, module.progress.step / trainer.max_steps)
        is_behind = self._judge(int(100 * share), figures)
        return is_behind and share < 1 and not trainer.should_stop
