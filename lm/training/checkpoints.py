"""Checkpoint files: atomic, versioned, and plain enough for `weights_only=True`."""

import errno
import os
import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from lm.system import atomic
from lm.system.errors import UserError, newer_format

FORMAT_VERSION = 1


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip() is not None:
                raise ValueError("wrong checksum")
        checkpoint: dict[str, Any] = torch.load(path, map_location="cpu", weights_only=True)
        version = int(checkpoint["wordlm"]["format_version"])
    except (
        zipfile.BadZipFile,
        pickle.UnpicklingError,
        RuntimeError,
        ValueError,
        KeyError,
        TypeError,
        EOFError,
    ) as error:
        raise UserError(
            f"{path} is damaged or is not a wordlm checkpoint; restore it, or start anew with init_from="
        ) from error
    if version > FORMAT_VERSION:
        raise newer_format(path, version, FORMAT_VERSION)
    return checkpoint


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through the temporary folder, where a full disk can truncate the old file."""

    def __init__(self, resumed: dict[str, Any] | None = None) -> None:
        self._resumed = resumed

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with atomic.replacing(Path(path)) as file:
            try:
                torch.save(checkpoint, file)
            except RuntimeError as error:  # how torch's writer reports a failed write
                cause = error.__context__
                raise cause if isinstance(cause, OSError) else OSError(errno.EIO, os.strerror(errno.EIO)) from None

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        resumed, self._resumed = self._resumed, None
        return resumed or read_checkpoint(Path(path))
