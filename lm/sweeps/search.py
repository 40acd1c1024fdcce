"""Keeps one search's trials in an Optuna study. The study holds all the state that resuming needs."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import optuna
from omegaconf import DictConfig
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from lm.runs.monitor import MONITORED
from lm.runs.reading import Run
from lm.runs.settings import key_of
from lm.settings import attempts
from lm.settings.arguments import quote
from lm.sweeps.options import Options
from lm.sweeps.space import Ranges, holds


class Search:
    """Starts and ends the trials of one search, which are numbered from 0.

    A database may also hold the trials of other sweeps, so each trial is tagged with its sweep's name.
    """

    def __init__(self, options: Options, name: str, sweep: str, figure: str) -> None:
        self._options = options
        self._sweep = sweep
        self._figure = figure
        self._storage = options.storage()
        self._study = optuna.create_study(
            storage=self._storage,
            study_name=name,
            direction=options.direction,
            sampler=options.sampler(0),
            pruner=options.pruner(),
            load_if_exists=True,
        )
        self._worst = math.inf if options.direction == "minimize" else -math.inf

    def trials(self) -> dict[int, FrozenTrial]:
        """Returns the last attempt at each trial, by its number."""
        own = [
            trial for trial in self._study.get_trials(deepcopy=False) if trial.user_attrs.get("sweep") == self._sweep
        ]
        return {trial.user_attrs["trial"]: trial for trial in own}

    def best(self) -> FrozenTrial | None:
        """Returns the best trial that has finished, if any has."""
        sign = math.copysign(1, self._worst)
        finished = [trial for _, trial in sorted(self.trials().items()) if result_of(trial) is not None]
        return min(finished, key=lambda trial: sign * (trial.value or 0), default=None)

    def begin(self, number: int, ranges: Ranges, params: Mapping[str, Any] | None = None) -> FrozenTrial | None:
        """Starts or continues a trial, and returns it. Returns None if the trial is already over.

        Its values are sampled, unless `params` or an earlier attempt gives them.
        """
        earlier = self.trials().get(number)
        if earlier is not None and earlier.state != TrialState.FAIL:
            return earlier if earlier.state == TrialState.RUNNING else None
        if params := (earlier.params if earlier else params):
            self._study.enqueue_trial(dict(params))
        self._study.sampler = self._options.sampler(number)
        trial = self._study.ask(ranges)
        trial.set_user_attr("trial", number)
        trial.set_user_attr("sweep", self._sweep)
        return self.trials()[number]

    def ticket(self, trial: FrozenTrial) -> str:
        """Returns the override that lets the `Judge` in the trial's process find this trial in the study."""
        place = f"folder:{quote(str(self._options.folder.absolute()))},study:{quote(self._study.study_name)}"
        return f"hydra.sweeper.trial={{{place},number:{trial.number},figure:{self._figure}}}"

    def note(self, trial: FrozenTrial, name: str, value: Any) -> None:
        self._storage.set_trial_user_attr(self._id_of(trial), name, value)

    def note_values(self, trial: FrozenTrial, ranges: Ranges, settings: Mapping[str, Any]) -> None:
        """Records the values that an unsampled trial ran with, so that the sampler can learn from it."""
        for key, distribution in ranges.items():
            if holds(distribution, value := settings.get(key_of(key))):
                internal = distribution.to_internal_repr(value)
                self._storage.set_trial_param(self._id_of(trial), key, internal, distribution)

    def end(self, trial: FrozenTrial, run: Run, figure: float | None = None) -> None:
        """Reports the outcome to Optuna. A diverged run gets the worst value, so that the search avoids that region."""
        self.note(trial, "status", run.status)
        self.note(trial, "folder", run.path.name)
        if attempts.was_refused(run):
            self._study.tell(trial.number, state=TrialState.FAIL)
        elif run.status == "pruned":
            self._study.tell(trial.number, state=TrialState.PRUNED)
        else:
            if figure is None and run.status == "finished":
                figure = _figure_in(run.results, self._figure)
            self._study.tell(trial.number, self._worst if figure is None else figure)

    def _id_of(self, trial: FrozenTrial) -> int:
        return _trial_id(self._storage, self._study.study_name, trial.number)


def result_of(trial: FrozenTrial) -> float | None:
    is_result = trial.state == TrialState.COMPLETE and trial.value is not None and math.isfinite(trial.value)
    return trial.value if is_result else None


def _trial_id(storage: BaseStorage, study: str, number: int) -> int:
    return storage.get_trial_id_from_study_id_trial_number(storage.get_study_id_from_name(study), number)


def _figure_in(figures: Mapping[str, Any], name: str) -> float | None:
    figure: float | None = figures.get(name)
    # A task that is scored on its answers has no bits per byte.
    return figures.get(MONITORED) if figure is None else figure


class Judge:
    """Reports each validation to Optuna from the trial's process, and returns whether the pruner stops the trial."""

    def __init__(self, sweeper: DictConfig) -> None:
        self._ticket = sweeper.trial
        self._options = Options.of(sweeper, Path(sweeper.trial.folder))

    def __call__(self, percent: int, figures: Mapping[str, float]) -> bool:
        storage = self._options.storage()
        study = optuna.load_study(study_name=self._ticket.study, storage=storage, pruner=self._options.pruner())
        trial_id = _trial_id(storage, self._ticket.study, self._ticket.number)
        last = storage.get_trial(trial_id).last_step
        if last is not None and percent < last:  # A resumed trial has already passed this point without being pruned.
            return False
        trial = optuna.Trial(study, trial_id)
        if percent != last:
            trial.report(_figure_in(figures, self._ticket.figure) or 0.0, percent)
        return trial.should_prune()
