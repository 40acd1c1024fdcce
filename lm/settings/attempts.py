"""Finds the run that a command began, when the command runs again in a resumed sweep or a requeued job."""

import hashlib
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from lm.cluster import slurm
from lm.runs.finding import run_folders
from lm.runs.reading import Run, read_run
from lm.runs.results import saved_position


class Job(NamedTuple):
    """Identifies a sweep's trial, or a command in a Slurm job. results.json stores the name as `origin`."""

    name: str
    is_trial: bool


def _digest(overrides: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(overrides)).encode()).hexdigest()[:6]


def slurm_job(overrides: Sequence[str]) -> Job | None:
    """Returns this command's job under Slurm, or None elsewhere.

    The name includes a hash of the overrides, since a batch script may hold several commands.
    """
    number = slurm.job_id()
    return None if number is None else Job(f"job-{number}-{_digest(overrides)}", is_trial=False)


def sweep_trial(number: int, varied: str) -> Job:
    return Job(f"trial {number}: {varied}", is_trial=True)


def is_taken_up_again(folder: Path) -> bool:
    """Returns whether this job should continue in `folder`, which an earlier start of the same command wrote.

    It should if it was requeued, or if the folder has no runs or an interrupted one. Otherwise the user is repeating
    the command on purpose.
    """
    statuses = [read_run(run).status for run in run_folders(folder)]
    return slurm.was_requeued() or not statuses or "interrupted" in statuses


def earlier_attempt(folder: Path, job: Job | None) -> Run | None:
    """Returns the run in `folder` if it is an earlier attempt at this job, or else None."""
    if job is None or not (folder / "config.yaml").exists():
        return None
    if not (folder / "results.json").exists():  # it was killed between writing the two files
        return Run(folder, "interrupted", {})
    run = read_run(folder)
    if job.is_trial:
        return run if run.results.get("origin", job.name) == job.name else None
    return run if run.results.get("origin") == job.name and is_taken_up_again(folder) else None


def was_refused(earlier: Run) -> bool:
    """Returns whether the run failed before its first step, for a reason that the user may since have fixed."""
    has_begun = saved_position(earlier.results)["steps"]
    return earlier.status == "failed" and not has_begun and not any(earlier.path.glob("checkpoints/*.ckpt"))


def announce_if_over(earlier: Run, is_search: bool = False) -> bool:
    """Returns whether the earlier run is over for good, and prints a notice if it is.

    A finished or pruned run is over. A diverged run is over, since it would diverge again. A search's trial that failed
    during training is over, since the search has already used that outcome. Other failures are retried.
    """
    has_failed_for_good = earlier.status == "failed" and is_search and not was_refused(earlier)
    if earlier.status not in ("finished", "pruned", "diverged") and not has_failed_for_good:
        return False
    verb = "was" if earlier.status == "pruned" else "has"
    print(f"{earlier.path} {verb} {earlier.status} already", file=sys.stderr)
    return True


def forget(refused: Run) -> None:
    """Deletes a refused run's files so that it starts afresh, since its saved settings may be what was refused."""
    for name in ("tensorboard", "checkpoints", "source", "snapshots"):
        shutil.rmtree(refused.path / name, ignore_errors=True)
    for name in ("config.yaml", "results.json"):
        (refused.path / name).unlink()
