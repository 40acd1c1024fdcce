"""Helpers shared by the callbacks that write more than scalars to TensorBoard."""

import re
from collections.abc import Callable

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter


def _logger_of(trainer: Trainer) -> TensorBoardLogger | None:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return next((logger for logger in loggers if isinstance(logger, TensorBoardLogger)), None)


def has_board(trainer: Trainer) -> bool:
    """Returns whether this process writes to TensorBoard."""
    return _logger_of(trainer) is not None


def write(trainer: Trainer, add: Callable[[SummaryWriter], object]) -> None:
    """Calls `add` with TensorBoard's writer, if there is one.

    A run's own logger makes the call later, on another thread, so `add` must hold copies of values that may change.
    """
    logger = _logger_of(trainer)
    if logger is None:
        return
    if hasattr(logger, "write"):
        logger.write(add)
    else:
        add(logger.experiment)


def write_text(trainer: Trainer, tag: str, text: str, step: int) -> None:
    write(trainer, lambda writer: writer.add_text(tag, fenced(text), step))


def fenced(text: str) -> str:
    """Wraps the text in a code fence longer than any inside it, so that TensorBoard does not render it as Markdown."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
