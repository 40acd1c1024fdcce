"""Makes an Optuna search repeatable, so that a resumed sweep can replay it."""

import logging
import math
import random
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from lm.runs.finding import read_run, run_folders
from lm.settings import arguments
from lm.system import atomic, credentials
from lm.system.errors import UserError

_TOLD = "objective.txt"
_STORAGE_KEY = "hydra.sweeper.storage"
_BY_HAND = "resume each unfinished trial by its folder"


def measure_for(varied_keys: Iterable[str]) -> str:
    """Returns the name of the figure that a search minimises.

    A search that can change the vocabulary uses bits per byte, since perplexity would favour the smallest vocabulary.
    """
    can_change_vocabulary = any(key.partition(".")[0] in ("data", "init_from") for key in varied_keys)
    return "valid_bits_per_byte" if can_change_vocabulary else "valid_ppl"


def check_one_text(varied_keys: Iterable[str]) -> None:
    """Refuses a search whose trials would validate on different texts, of which it would choose the easiest."""
    for key in varied_keys:
        if key in ("data", "data.name", "data.path", "data.column", "data.keyed", "data.lowercase"):
            raise UserError(f"a search cannot rank trials whose {key} differs; search on one text at a time")


def objective(results: Mapping[str, Any], measure: str = "valid_ppl") -> float:
    """Returns the figure that Optuna minimises, which is infinite for a run that did not finish."""
    if results.get("status") != "finished":
        return math.inf
    return float(results.get(measure) or math.inf)


def note_told_figure(trial: Path, figure: float) -> None:
    """Saves the figure that Optuna was given for a trial, so that a replay of the search can give it again.

    results.json cannot serve for this, since it changes if the trial is trained further.
    """
    atomic.write_text(trial / _TOLD, f"{figure!r}\n")


def told_figure(trial: Path) -> float | None:
    try:
        return float((trial / _TOLD).read_text())
    except (FileNotFoundError, ValueError):
        return None


def real_storage(shown: str) -> str:
    """Gives Optuna its database's address with the password, which the sweep's files and output lack."""
    return str(credentials.reveal(_STORAGE_KEY, shown))


def connect_storage(sweeper: DictConfig) -> None:
    shown = sweeper.get("storage")
    if not isinstance(shown, str) or credentials.HIDDEN not in shown:
        return
    try:
        real_storage(shown)
    except KeyError:
        raise UserError(f"a sweep does not save the password in {_STORAGE_KEY}; give that key again") from None
    OmegaConf.register_new_resolver("storage", real_storage, replace=True)
    with read_write(sweeper):
        sweeper.storage = f"${{storage:{arguments.quote(shown)}}}"
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper._impl").addFilter(_hide_passwords)


def _hide_passwords(record: logging.LogRecord) -> bool:
    record.msg = credentials.without_passwords(str(record.msg))
    return True


def settle_seed(sweeper: DictConfig) -> int | None:
    """Draws the sampler's seed if it has none, and returns it. A grid has no sampler."""
    sampler = sweeper.get("sampler")
    if sampler is None or "seed" not in sampler:
        return None
    if sampler.seed is None:
        _set_seed(sampler, random.SystemRandom().randrange(2**31))
    return int(sampler.seed)


def _set_seed(sampler: DictConfig, seed: int) -> None:
    with read_write(sampler):
        sampler.seed = seed


def prepare_replay(sweeper: DictConfig, seed: int | None, folder: Path) -> None:
    if "sampler" not in sweeper:
        return
    if seed is None:
        raise UserError(f"the sampler of {folder} has no seed, so its search cannot be repeated; {_BY_HAND}")
    _set_seed(sweeper.sampler, seed)
    if sweeper.storage is not None:
        _empty_study(sweeper.storage, sweeper.study_name, folder)


def _empty_study(storage: Any, name: str | None, folder: Path) -> None:
    """Deletes the stored study, which the replay refills from the trials' folders. Refuses if it has other trials."""
    import optuna

    if name not in [summary.study_name for summary in optuna.get_all_study_summaries(storage)]:
        return
    own_values = {told_figure(path) or objective(read_run(path).results) for path in run_folders(folder)}
    for trial in optuna.load_study(name, storage).trials:
        if trial.value is not None and trial.value not in own_values:
            raise UserError(f"the study {name} has trials from outside {folder}, so it cannot be replayed; {_BY_HAND}")
    optuna.delete_study(name, storage)
