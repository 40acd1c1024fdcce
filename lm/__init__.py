"""wordlm trains small word-level language models, and scores text with them."""

from __future__ import annotations

import os
import time
import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lm.system import package, startup
from lm.system.environment import environment_with
from lm.system.errors import UserError

if TYPE_CHECKING:
    from pytorch_lightning import Callback

    from lm.inference.trained import TrainedModel
    from lm.rnn.naming import CellLike
    from lm.training import Config

__all__ = ["UserError", "compare", "compose", "fit", "load"]
__version__ = package.VERSION

if package.CONF_PARENT != package.FOLDER:  # so that a checkout has lm.conf and lm.callbacks too
    __path__.append(str(package.CONF_PARENT))


def load(
    run: str | os.PathLike[str] | Sequence[str | os.PathLike[str]],
    backend: str | None = None,
    device: str = "cpu",
    cell: CellLike | None = None,
    imports: Sequence[str] = (),
    allow_changes: bool = False,
) -> TrainedModel:
    """Opens a saved model for scoring and generating. Give a run's folder, a model's folder, or a list for an ensemble.

    `imports` names the modules that have your own layers and head. `cell` names your own one-step module.
    Add `allow_changes=True` if you have changed that code since training.
    """
    from lm.inference.loading import open_runs

    runs = [run] if isinstance(run, str | os.PathLike) else list(run)
    return open_runs(runs, backend, device, cell, imports, allow_changes)


def compare(*folders: str | os.PathLike[str], baseline: str | os.PathLike[str] | None = None) -> list[dict[str, Any]]:
    """Returns the rows of `compare --json`, one for each run under the folders. `pandas.DataFrame` takes them."""
    from lm.runs.finding import named_folder
    from lm.tracking.compare import rows
    from lm.tracking.ranking import find_runs

    if not folders:
        raise UserError("compare needs runs; give a run's folder, or a folder of them such as outputs")
    return rows(find_runs(map(named_folder, folders), None if baseline is None else named_folder(baseline)))


def compose(*overrides: str) -> Config:
    """Returns the checked configuration that `train.py` would use. With `minutes=`, it times a few steps first."""
    with warnings.catch_warnings(), environment_with(**startup.before_torch()):  # imports add warning filters
        from lm.launch import api

        return api.compose(overrides)


def fit(*overrides: str, callbacks: Sequence[Callback] = ()) -> dict[str, Any]:
    """Trains as `train.py` does, and returns the content of results.json. `callbacks` adds to the configured ones."""
    started = time.monotonic()
    with warnings.catch_warnings(), environment_with(**startup.before_torch()):
        from lm.launch import api

        return api.fit(overrides, callbacks, started)
