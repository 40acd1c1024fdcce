"""The callback that turns validation and test losses into metrics, and picks out the monitored metric."""

import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import torch
from pytorch_lightning import LightningModule, Trainer

from lm.data.batches import Window
from lm.data.corpus import Corpus
from lm.model.totals import Sums, total_of
from lm.runs.figures import is_blown_up
from lm.runs.monitor import DEFAULT_TAG, MONITORED, tag_of
from lm.system.errors import UserError
from lm.training import loop_state
from lm.training.config import Config
from lm.training.keepers import Keeper
from lm.training.loaders import validation_windows
from lm.training.weights import checksum, network_of

_ALIKE_IN_ALL_PROCESSES: dict[str, Any] = {"sync_dist": True, "reduce_fx": "max"}


def _ends_one_of_several(lengths: list[int | float], loader: int, index: int) -> bool:
    return len(lengths) > 1 and index + 1 == lengths[loader]


class EvaluationKeeper(Keeper):
    """Validates and tests on the averaged weights, if there are any. It also evaluates the `data.also` texts."""

    _figures: dict[str, float]  # of the latest validation
    _logged_tags: list[str]  # the tags that had been logged when the latest validation ended
    _not_new: tuple[object, ...] = ()  # the values in `callback_metrics` that we wrote or have already read
    _has_own_perplexity = False  # This is true if the user's module logs perplexity/valid itself.

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._ledger.read_losses()
        self._ledger.on_monitored = None
        trainer.callback_metrics.pop(DEFAULT_TAG, None)
        self._begin()

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._begin()

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._begin()

    def _begin(self) -> None:
        self._updates.hold_average(True)
        self._ledger.totals = {}  # It stays empty under a subclass's own `validation_step` or `test_step`.

    def _sums(self, own: torch.Tensor) -> Sums:
        return Sums(*self._ledger.sum_over_processes(own).tolist())

    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, _: Any, window: Window, index: int, dataloader_idx: int = 0
    ) -> None:
        if not trainer.sanity_checking and _ends_one_of_several(trainer.num_val_batches, dataloader_idx, index):
            self._log_loader(module, "valid", dataloader_idx)

    def on_test_batch_end(
        self, trainer: Trainer, module: LightningModule, _: Any, window: Window, index: int, dataloader_idx: int = 0
    ) -> None:
        if _ends_one_of_several(trainer.num_test_batches, dataloader_idx, index):
            self._log_loader(module, "test", dataloader_idx)

    def _log_loader(self, module: LightningModule, split: str, loader: int) -> None:
        """Logs one loader's metrics. Lightning appends the loader's index to their tags.

        The first loader's metrics are also logged under the plain tags, when the whole evaluation ends.
        """
        if loader in self._ledger.totals:
            for name, value in self._sums(self._ledger.totals[loader].sums).figures(split).items():
                module.log(tag_of(name), value, batch_size=1, **_ALIKE_IN_ALL_PROCESSES)

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        if trainer.sanity_checking:
            return
        ledger = self._ledger
        self._figures = {}
        if 0 in ledger.totals:
            sums = self._sums(ledger.totals[0].sums)
            ledger.results["valid_tokens"] = int(sums.tokens)
            self._figures = sums.figures("valid")
            if self._has_own_perplexity or DEFAULT_TAG in trainer.callback_metrics:
                del self._figures["valid_ppl"]
        by_line = cast(Config, module.config).data.by_line
        for name, text in cast(Corpus, module.corpus).further.items():
            windows = validation_windows(text, by_line, trainer.global_rank, trainer.world_size)
            self._figures |= self._sums(total_of(network_of(module), windows)).figures(name)
        ledger.validated_checksum = checksum(module)
        ledger.figures = self._figures
        tagged = {tag_of(name): torch.tensor(value) for name, value in self._figures.items()}
        if loop_state.is_fitting(trainer):  # `module.log` would clash with a subclass's own call for the same tag.
            trainer.callback_metrics.update(tagged)
            self._not_new += tuple(tagged.values())
            return
        to_logger = False if self._is_off_the_chart(self._figures) else None
        for name, value in self._figures.items():
            module.log(tag_of(name), value, logger=to_logger, **_ALIKE_IN_ALL_PROCESSES)

    def _is_off_the_chart(self, figures: Mapping[str, float]) -> bool:
        """Returns whether the perplexity is too high to chart, as after divergence or a poor `init_from`."""
        is_judged = not self._ledger.results["answers"] and not self._ledger.progress.has_own_loss
        return is_judged and is_blown_up(figures.get("valid_ppl"), self._ledger.results["vocab_size"])

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Logs the validation's metrics, and merges in those that a subclass has logged.

        If the monitored metric is not among them, a later callback can still pass it to `log_scalars`.
        """
        if trainer.sanity_checking:
            return
        ledger = self._ledger
        figures = self._figures
        metrics = trainer.callback_metrics
        new = {tag: value for tag, value in metrics.items() if not any(value is old for old in self._not_new)}
        self._not_new = tuple(metrics.values())
        if DEFAULT_TAG in new and (loop_state.is_fitting(trainer) or "valid_ppl" not in figures):
            self._has_own_perplexity = True
            figures.pop("valid_ppl", None)
        ours = {tag_of(name): value for name, value in figures.items()}
        if loop_state.is_fitting(trainer) and ours:
            ledger.check_perplexity(figures.get("valid_ppl"))
            ledger.log_scalars(ours)
            trainer.logged_metrics.update({tag: metrics[tag] for tag in ours})
            trainer.progress_bar_metrics.update({tag: ours[tag] for tag in ours.keys() & {DEFAULT_TAG}})
        logged: dict[str, Any] = {**ledger.scalars, **new, **ours}
        ledger.scalars = {}
        point = {"step": ledger.progress.step, "tokens": ledger.progress.tokens, "seconds": ledger.training_seconds}
        if not self._is_off_the_chart(figures):
            ledger.progress.curve.append(point)
        if DEFAULT_TAG in logged:
            figures["valid_ppl"] = float(logged[DEFAULT_TAG])
        point |= figures
        self._logged_tags = sorted(logged)
        ledger.on_monitored = functools.partial(self._take, trainer, point, loop_state.validation_is_scheduled(trainer))
        if ledger.monitor.tag in logged:
            ledger.on_monitored(float(logged[ledger.monitor.tag]))

    def _take(self, trainer: Trainer, point: dict[str, float], is_scheduled: bool, value: float) -> None:
        """Records the monitored metric, and passes it on to the learning rate schedule.

        The schedule sees only the last value of each epoch. With `check_val_every_n_epoch=None` it sees every scheduled
        validation.
        """
        ledger = self._ledger
        ledger.on_monitored = None
        ledger.scalars = {}
        value = trainer.strategy.broadcast(value)  # All processes must decide alike.
        self._figures[MONITORED] = ledger.monitor.worst if math.isnan(value) else value
        if not ledger.monitor.is_default:
            point[MONITORED] = self._figures[MONITORED]
        if is_scheduled and trainer.check_val_every_n_epoch is None:
            ledger.progress.answer_validation(ledger.recipe, ledger.monitor, self._figures[MONITORED])
            self._updates.set_rate(ledger)
        elif is_scheduled:
            ledger.progress.epoch_monitored = self._figures[MONITORED]

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: Any) -> None:
        self._stop_waiting(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._stop_waiting(trainer)

    def _stop_waiting(self, trainer: Trainer) -> None:
        """Stops waiting for the monitored metric. It is an error if the run needs it and it was never logged."""
        ledger = self._ledger
        was_waiting = ledger.on_monitored is not None
        ledger.on_monitored = None
        if not was_waiting or not ledger.progress.step or any(MONITORED in point for point in ledger.progress.curve):
            return
        if not ledger.monitor.is_default:
            tags = ", ".join(self._logged_tags)
            raise UserError(
                f"monitor={ledger.monitor.tag} has not been logged by a validation; log it, or use one of {tags}"
            )
        recipe = ledger.recipe
        if self._updates.follows_schedule(trainer) and (recipe.schedule == "plateau" or recipe.average == "triggered"):
            raise UserError(f"the recipe's schedule or averaging needs {DEFAULT_TAG}; log it in your validation_step")

    def on_test_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        ledger = self._ledger
        if 0 not in ledger.totals:
            return
        sums = Sums(*ledger.totals[0].sums.tolist())  # Each process has read the whole split.
        ledger.test_figures = sums.figures("test")
        ledger.results["test_tokens"] = int(sums.tokens)
        ledger.results["test_known_ppl"] = sums.known_ppl
        for name, value in ledger.test_figures.items():
            module.log(tag_of(name), value, **_ALIKE_IN_ALL_PROCESSES)

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        """Takes the perplexity that a subclass has measured by itself."""
        if 0 not in self._ledger.totals and (own := trainer.callback_metrics.get("perplexity/test")) is not None:
            self._ledger.test_figures = {"test_ppl": float(own)}
