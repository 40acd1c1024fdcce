"""Checkpoint files: versioned, and plain enough for `weights_only=True`.

Beside Lightning's entries, `checkpoint["wordlm"]` holds what `lm.training.checkpointing` puts there.
"""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from lm.data.vocabulary import EXTRA_FILES, Vocabulary
from lm.runs.migrations import checkpoints as migrations
from lm.system.errors import UserError, newer_format

FORMAT_VERSION = 7
# This entry holds the run's settings, and any changes made to them on resuming.
RECORD_IN_CHECKPOINT = "wordlm_experiment"

Checkpoint = dict[str, Any]

_DAMAGE = (zipfile.BadZipFile, pickle.UnpicklingError, RuntimeError, ValueError, KeyError, TypeError, EOFError)


def read_checkpoint(path: Path) -> Checkpoint:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load does not look at the checksums
            if archive.testzip() is not None:
                raise ValueError("wrong checksum")
        checkpoint: Checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        upgrade(checkpoint, path)
    except _DAMAGE as error:
        raise UserError(
            f"{path} is damaged or is not a wordlm checkpoint; restore it, or start anew with init_from="
        ) from error
    return checkpoint


def upgrade(checkpoint: Checkpoint, path: Path | None = None) -> None:
    """Adds the entries that an older format lacks."""
    version = int(checkpoint["wordlm"]["format_version"])
    if version > FORMAT_VERSION:
        raise newer_format(path or Path("the checkpoint"), version, FORMAT_VERSION)
    checkpoint["wordlm"] = migrations.checkpoint_entries(checkpoint, path) | {"format_version": FORMAT_VERSION}


def saved_vocabulary(checkpoint: Checkpoint) -> Vocabulary | None:
    """Returns the checkpoint's vocabulary, or None if it has none and the text must be read to rebuild it."""
    saved = checkpoint["wordlm"]
    if saved["words"] is None:
        return None
    contents = saved["vocabulary_extras"]
    extras = {name: contents[name].numpy().tobytes() for name in EXTRA_FILES if name in contents}
    return Vocabulary(saved["words"].split("\n"), extras).without_other_words()


def vocabulary_entries(vocabulary: Vocabulary) -> dict[str, Any]:
    extras = {name: torch.tensor(np.frombuffer(content, np.uint8)) for name, content in vocabulary.extras.items()}
    return {"words": "\n".join(vocabulary.words), "vocabulary_extras": extras}
