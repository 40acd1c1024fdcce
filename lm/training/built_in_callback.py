"""The base of wordlm's own callbacks, and the two promises that any callback can make."""

from typing import Any

from pytorch_lightning import Callback
from pytorch_lightning.callbacks import (
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)

# Lightning's callbacks cannot say so themselves.
LIGHTNINGS_WATCHERS = (
    DeviceStatsMonitor,
    LearningRateMonitor,
    ModelCheckpoint,
    ModelSummary,
    RichModelSummary,
    RichProgressBar,
    TQDMProgressBar,
)


class BuiltInCallback(Callback):
    """Leaves the weights alone between two steps, and changes nothing that a run's settings do not say."""

    reads_weights_between_steps = False
    only_watches = True

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Takes both promises back for a subclass of one of our callbacks, unless it makes them itself."""
        super().__init_subclass__(**arguments)
        if BuiltInCallback not in cls.__bases__:
            cls.reads_weights_between_steps = vars(cls).get("reads_weights_between_steps", True)
            cls.only_watches = vars(cls).get("only_watches", False)


def reads_weights_between_steps(callback: Callback) -> bool:
    return bool(getattr(callback, "reads_weights_between_steps", True))


def only_watches(callback: Callback) -> bool:
    """Returns whether a run learns the same with and without this callback."""
    return bool(getattr(callback, "only_watches", type(callback) in LIGHTNINGS_WATCHERS))
