"""Reads `hydra.sweeper`, and builds the storage, the sampler and the pruner that it names."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import numpy as np
import optuna
from omegaconf import DictConfig, OmegaConf
from optuna.storages import BaseStorage, JournalStorage
from optuna.storages.journal import JournalFileBackend

from lm.runs.settings import flatten
from lm.system import credentials
from lm.system.errors import UserError, first_line
from lm.system.fields import Count, Natural
from lm.system.validation import convert

JOURNAL = "optuna.log"
_KEY = "hydra.sweeper"
# A pruner's step is one percent of a run. Pruning starts late because our schedules decay the learning rate to zero,
# and so the best trial is often behind at first.
_GENTLE = {"n_startup_trials": 3, "n_warmup_steps": 75}
_PRUNER_ARGUMENTS: dict[str, dict[str, Any]] = {
    "MedianPruner": _GENTLE,
    "PercentilePruner": _GENTLE | {"percentile": 75},
    "HyperbandPruner": {"min_resource": 25, "max_resource": 100},
}


@dataclass
class Options:
    folder: Path
    direction: Literal["minimize", "maximize"]
    study_name: str
    address: str | None  # of Optuna's database, without its password
    trials: int
    side_by_side: int  # how many trials of one search are started together
    seeds: int | None  # the number of final runs per contestant in a study; None for a plain search
    params: list[str]  # as overrides
    sampler_settings: dict[str, Any]
    pruner_name: str | None
    pruner_arguments: dict[str, Any]

    @classmethod
    def of(cls, sweeper: DictConfig, folder: Path) -> "Options":
        given: Any = OmegaConf.to_container(sweeper, resolve=True)

        def checked(kind: Any, name: str) -> Any:
            return convert(kind, given[name], f"{_KEY}.{name}")

        params = flatten(checked(dict[str, Any] | None, "params") or {})
        return cls(
            folder=folder,
            direction=checked(Literal["minimize", "maximize"], "direction"),
            study_name=str(given["study_name"] or "wordlm"),
            address=checked(str | None, "storage"),
            trials=checked(Count, "n_trials"),
            side_by_side=checked(Count, "n_jobs"),
            seeds=checked(Count | None, "seeds"),
            params=[f"{key}={value}" for key, value in params.items() if value is not None],
            sampler_settings=checked(dict[str, Any], "sampler"),
            pruner_name=checked(str | None, "pruner"),
            pruner_arguments=checked(dict[str, Any], "pruner_args"),
        )

    def storage(self) -> BaseStorage:
        if self.address is None:
            return JournalStorage(JournalFileBackend(str(self.folder / JOURNAL)))
        try:
            address = credentials.reveal(f"{_KEY}.storage", self.address)
        except KeyError:
            raise UserError(f"a sweep does not save the password in {_KEY}.storage; give that key again") from None
        try:
            return optuna.storages.RDBStorage(address)
        except Exception as error:  # each database's driver has its own
            cause = credentials.without_passwords(first_line(error))
            raise UserError(f"cannot open {self.address} ({cause}); correct or drop {_KEY}.storage") from None

    def sampler(self, trial: int) -> optuna.samplers.BaseSampler:
        """Returns a sampler seeded for this trial, so that a resumed search draws what an uninterrupted one would."""
        settings = dict(self.sampler_settings)
        kind = _class_in(optuna.samplers, "Sampler", settings.pop("name"))
        if kind in (optuna.samplers.GridSampler, optuna.samplers.BruteForceSampler):
            raise UserError(f"{_KEY}.sampler cannot be a grid sampler; for a grid, use -m without experiment=")
        seed = convert(Natural, settings["seed"], f"{_KEY}.sampler.seed")
        settings["seed"] = int(np.random.SeedSequence([seed, trial]).generate_state(1)[0])
        if "n_startup_trials" not in inspect.signature(kind).parameters:
            del settings["n_startup_trials"]
        sampler: optuna.samplers.BaseSampler = _built(kind, settings, "sampler")
        return sampler

    def pruner(self) -> optuna.pruners.BasePruner:
        kind = _class_in(optuna.pruners, "Pruner", self.pruner_name or "nop")
        given = self.pruner_arguments if self.pruner_name else {}
        pruner: optuna.pruners.BasePruner = _built(
            kind, _PRUNER_ARGUMENTS.get(kind.__name__, {}) | given, "pruner_args"
        )
        return pruner


def _class_in(module: ModuleType, suffix: str, name: object) -> type:
    """Finds one of Optuna's classes by a name such as `median` or `MedianPruner`."""
    names = [each for each in module.__all__ if each.endswith(suffix) and not each.startswith("Base")]
    by_short_name = {each.removesuffix(suffix).lower(): each for each in names}
    short = str(name).rpartition(".")[2].removesuffix(suffix).replace("_", "").lower()
    if short not in by_short_name:
        raise UserError(f"{_KEY}.{suffix.lower()}: Optuna has no {name}; use one of {', '.join(sorted(by_short_name))}")
    kind: type = getattr(module, by_short_name[short])
    return kind


def _built(kind: type, settings: dict[str, Any], key: str) -> Any:
    try:
        return kind(**settings)
    except (TypeError, ValueError, ImportError) as error:
        raise UserError(f"{kind.__name__} raised {first_line(error)}; correct {_KEY}.{key}") from error
