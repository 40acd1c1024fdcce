"""Checkpoint files: atomic, versioned, and plain enough for `weights_only=True`."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch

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
