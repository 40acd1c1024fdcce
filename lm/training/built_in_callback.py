"""The base class of wordlm's own callbacks, and two attributes that any callback can set.

`only_watches = True` declares that the callback does not affect training. `reads_weights_between_steps = False`
declares that it does not read the weights between two steps, which allows a faster sparse update.
"""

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

# These callbacks of Lightning do not affect training, but they have no `only_watches` attribute to say so.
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
    """A callback that by default neither reads the weights between steps nor affects training."""

    reads_weights_between_steps = False
    only_watches = True

    def __init_subclass__(cls, **arguments: Any) -> None:
        """Resets both attributes to their cautious values in a subclass of a built-in callback, unless it sets them."""
        super().__init_subclass__(**arguments)
        if BuiltInCallback not in cls.__bases__:
            cls.reads_weights_between_steps = vars(cls).get("reads_weights_between_steps", True)
            cls.only_watches = vars(cls).get("only_watches", False)


def reads_weights_between_steps(callback: Callback) -> bool:
    return bool(getattr(callback, "reads_weights_between_steps", True))


def only_watches(callback: Callback) -> bool:
    """Returns whether a run learns the same with and without this callback."""
    return bool(getattr(callback, "only_watches", type(callback) in LIGHTNINGS_WATCHERS))
