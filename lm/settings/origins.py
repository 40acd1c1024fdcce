"""How a command that runs again, in a resumed sweep or a requeued job, finds the run that it began."""

import hashlib
import shutil
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple

from omegaconf import ListConfig, OmegaConf

from lm.cluster import slurm
from lm.runs.finding import Run, read_run, run_folders
from lm.settings.arguments import key_of

_KEYS_OF_SEVERAL_PROCESSES = ("trainer", "trainer.devices", "trainer.num_nodes", "experiment")


class Origin(NamedTuple):
    name: str  # results.json keeps it
    is_trial: bool


def _digest(overrides: Sequence[str]) -> str:
    return hashlib.sha256(repr(list(overrides)).encode()).hexdigest()[:6]


def job_origin(overrides: Sequence[str]) -> Origin | None:
    """A batch script may hold several commands."""
    job = slurm.job_id()
    return None if job is None else Origin(f"job-{job}-{_digest(overrides)}", is_trial=False)


def trial_origin(number: int, varied: str) -> Origin:
    return Origin(f"trial {number}: {varied}", is_trial=True)


def is_taken_up_again(folder: Path) -> bool:
    """Whether this job, having written `folder`, is back for it. Otherwise it repeats a command, as people do."""
    statuses = [read_run(run).status for run in run_folders(folder)]
    return slurm.was_requeued() or not statuses or "interrupted" in statuses


def earlier_attempt(folder: Path, origin: Origin | None) -> Run | None:
    """The run in `folder`, if it has this origin."""
    if origin is None or not (folder / "config.yaml").exists():
        return None
    if not (folder / "results.json").exists():  # killed between the two
        return Run(folder, "interrupted", {}, {})
    run = read_run(folder)
    if origin.is_trial:
        return run if run.results.get("origin", origin.name) == origin.name else None  # the first release kept none
    return run if run.results.get("origin") == origin.name and is_taken_up_again(folder) else None


def was_refused(earlier: Run) -> bool:
    """Whether it failed before its first step, by a cause that the user may have mended."""
    has_begun = earlier.results.get("steps") or earlier.results.get("diverged")
    return earlier.status == "failed" and not has_begun and not any(earlier.path.glob("checkpoints/*.ckpt"))


def announce_if_over(earlier: Run, is_search: bool = False) -> bool:
    """A run that diverged would do so again, and a search has gone on from a failure. Other failures are retried."""
    has_failed_for_good = earlier.results.get("diverged") or (is_search and not was_refused(earlier))
    if earlier.status != "finished" and not (earlier.status == "failed" and has_failed_for_good):
        return False
    print(f"{earlier.path} has {earlier.status} already", file=sys.stderr)
    return True


def forget(refused: Run) -> None:
    """Its saved settings may hold the very cause."""
    for name in ("tensorboard", "checkpoints"):
        shutil.rmtree(refused.path / name, ignore_errors=True)
    for name in ("config.yaml", "results.json"):
        (refused.path / name).unlink()


def new_folder(parent: str, suffix: str, overrides: ListConfig) -> str:
    """The resolver that names a run or a sweep: by the time, or by the Slurm job, which will be back for it."""
    as_typed: Any = OmegaConf.to_container(overrides, resolve=False)
    origin = job_origin(as_typed)
    if origin is not None:
        shares_run = any(key_of(override) in _KEYS_OF_SEVERAL_PROCESSES for override in as_typed)
        task = "" if shares_run or slurm.tasks() == 1 else f"-task-{slurm.task_number()}"
        folder = f"{parent}/{origin.name}{task}{suffix}"
        if is_taken_up_again(Path(folder)):
            return folder
    return f"{parent}/{datetime.now():%Y-%m-%d_%H-%M-%S.%f}{suffix}"
