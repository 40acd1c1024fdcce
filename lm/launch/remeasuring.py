"""Keeps validation metrics comparable when a run resumes with a different `trainer.limit_val_batches`."""

import copy
import itertools
from collections.abc import Mapping

from torch import Tensor

from lm.model import LanguageModel
from lm.model.totals import Sums, total_of
from lm.runs.checkpoints import Checkpoint
from lm.runs.monitor import MONITORED, tag_of
from lm.system.errors import UserError
from lm.training import LanguageModelModule
from lm.training.loaders import validation_windows
from lm.training.trainer_options import portion


class Validation:
    """Validates given weights under the run's current settings. `limit` is the Trainer's `limit_val_batches`."""

    def __init__(self, module: LanguageModelModule, limit: int | float) -> None:
        self._module = module
        self._by_line = module.config.data.by_line
        self._windows = validation_windows(module.corpus.text("valid"), self._by_line)
        self._count = portion(limit, len(self._windows))

    def differs_from(self, checkpoint: Checkpoint) -> bool:
        """Returns whether the checkpoint was validated on a different number of tokens than the run now uses.

        It returns False if the run no longer validates, so that the run keeps its old metrics.
        """
        before = checkpoint["wordlm"]["results"].get("valid_tokens")
        return before is not None and self._count > 0 and before != self._windows.tokens_in(self._count)

    def figures_of(self, state_dict: Mapping[str, Tensor]) -> dict[str, float]:
        network = copy.deepcopy(self._module.model).eval()
        network.load_state_dict({name: state_dict[f"model.{name}"] for name in network.state_dict()})
        sums = Sums(*total_of(network, itertools.islice(self._windows, self._count)).tolist())
        figures = sums.figures("valid") | self.further_figures(network)
        by_tag = {tag_of(name): value for name, value in figures.items()}
        tag = self._module.config.monitor
        if tag not in by_tag:
            raise UserError(
                f"trainer.limit_val_batches has changed, and {tag} cannot be measured again for the best weights; "
                "restore the earlier limit"
            )
        return figures | {MONITORED: by_tag[tag]}

    def further_figures(self, network: LanguageModel) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name, text in self._module.corpus.further.items():
            figures |= Sums(*total_of(network, validation_windows(text, self._by_line)).tolist()).figures(name)
        return figures


def forget_validations(checkpoint: Checkpoint) -> None:
    """Drops the checkpoint's validation history, which is not comparable with the validations to come."""
    saved = checkpoint["wordlm"]
    saved["figures"] = None
    saved["progress"] |= {"history": [], "curve": [], "stale_epochs": 0, "epoch_monitored": None}
    saved["progress"]["best_monitored"] = None
    del saved["results"]["valid_tokens"]
