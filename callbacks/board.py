"""What the callbacks that write more than scalars to TensorBoard share."""

import re
from collections.abc import Callable

from pytorch_lightning import Trainer
from pytorch_lightning.loggers import TensorBoardLogger
from torch.utils.tensorboard import SummaryWriter


def _logger_of(trainer: Trainer) -> TensorBoardLogger | None:
    loggers = trainer.loggers if trainer.is_global_zero else []
    return next((logger for logger in loggers if isinstance(logger, TensorBoardLogger)), None)


def has_board(trainer: Trainer) -> bool:
    """Whether this process writes to TensorBoard."""
    return _logger_of(trainer) is not None


def write(trainer: Trainer, add: Callable[[SummaryWriter], object]) -> None:
    """Calls `add` with TensorBoard's writer, if any. A run's logger does so later, so give it copies of live values."""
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
    """TensorBoard reads text as Markdown. A fence longer than any in the text keeps it as it is."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
