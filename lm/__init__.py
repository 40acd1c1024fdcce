"""wordlm: word-level recurrent language models."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from lm.compat import hook

if TYPE_CHECKING:
    from lm.inference.trained import TrainedModel

__version__ = "0.1.0"

# A wheel holds conf/ and callbacks/ inside this package; a checkout has them beside it.
_package = Path(__file__).resolve().parent
if not (_package / "conf").is_dir():
    __path__.append(str(_package.parent))

hook.install()


def load(run: str | os.PathLike[str], backend: str | None = None, device: str = "cpu") -> TrainedModel:
    """Opens a run folder, or its `model/`, for scoring and generating."""
    from lm.inference.trained import TrainedModel

    return TrainedModel.open(run, backend, device)
