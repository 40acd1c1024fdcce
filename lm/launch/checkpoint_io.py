"""Makes Lightning write checkpoints atomically, and read them as plain data."""

import errno
import os
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from lm.runs.checkpoints import read_checkpoint
from lm.system import atomic


class AtomicCheckpointIO(TorchCheckpointIO):
    """Writes checkpoints atomically. Lightning's own writer can truncate the old file on a full disk."""

    def __init__(self, resumed: dict[str, Any] | None = None) -> None:
        self.resumed = resumed

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic.replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch's writer reports a failed write
                if isinstance(error.__context__, OSError):
                    raise error.__context__ from None
                raise OSError(errno.EIO, os.strerror(errno.EIO)) from None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        resumed = self.resumed
        self.resumed = None
        return resumed or read_checkpoint(Path(path))
