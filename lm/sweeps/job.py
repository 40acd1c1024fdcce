"""Defines the function that Hydra calls for a single run, and for each trial of a sweep."""

import contextlib
import gc
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import psutil
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lm.cluster.signals import Interrupted, Pruned
from lm.cluster.slurm import is_first_process
from lm.runs import study_record
from lm.runs.figures import shown_status
from lm.runs.folder import RunFolder
from lm.runs.reading import Run
from lm.runs.settings import Settings, conf_folder
from lm.settings import attempts, composing
from lm.sweeps import parallel
from lm.system import startup
from lm.system.errors import explain, one_line_errors


def job(composed: DictConfig) -> Run:
    """Runs one run or trial, and returns its outcome."""
    context = HydraConfig.get()
    sweeping = context.mode == RunMode.MULTIRUN
    is_searching = sweeping and context.sweeper.get("trial") is not None
    started = time.monotonic() if sweeping else _start_of_process()
    request, own_job = _request_and_job(composed, context, sweeping)

    # A resumed sweep or a requeued job may have been here before.
    earlier = None if composed.get("resume") else attempts.earlier_attempt(request.folder, own_job)
    if earlier is not None and attempts.announce_if_over(earlier, is_searching):
        return earlier
    continues = earlier is not None and not attempts.was_refused(earlier)
    if earlier is not None and not continues and is_first_process():
        attempts.forget(earlier)

    judge = None
    if is_searching:
        from lm.sweeps.search import Judge  # it imports Optuna

        judge = Judge(context.sweeper)
    with parallel.trial_is_running:
        results = _attempt(request, started, own_job and own_job.name, continues, sweeping, judge)
    if results:
        return Run(request.folder, shown_status(results), results)
    ended = attempts.earlier_attempt(request.folder, own_job)
    return ended or Run(request.folder, "failed", {})


def _start_of_process() -> float:
    """Returns when this process started, by `time.monotonic`, since a single run's time includes starting Python."""
    age = time.time() - psutil.Process().create_time()
    return time.monotonic() - age


def _request_and_job(
    composed: DictConfig, context: HydraConf, sweeping: bool
) -> tuple[composing.Request, attempts.Job | None]:
    unresolved: Any = OmegaConf.to_container(context, resolve=False)  # a path may contain ${
    folder = Path(unresolved["runtime"]["output_dir"])
    main = next(source for source in unresolved["runtime"]["config_sources"] if source["provider"] == "main")
    flags = _config_flags(unresolved)
    request = composing.Request(composed, unresolved["overrides"]["task"], folder, Path(main["path"]), flags)
    # A study's runs are identified by their folder names, not by Hydra's job numbers.
    if sweeping and context.sweeper.get("seeds") is not None:
        stage = "final" if context.sweeper.trial is None else study_record.TUNING
        return request, attempts.Job(f"{stage} run {folder.name}", is_trial=True)
    if sweeping:
        return request, attempts.sweep_trial(context.job.num, unresolved["job"]["override_dirname"])
    return request, attempts.slurm_job(request.overrides)


def _config_flags(context: Any) -> list[str]:
    """Returns the flags with which this command has named configuration files of the user's own."""
    names = {"main": "--config-path", "command-line": "--config-dir"}
    sources = [source for source in context["runtime"]["config_sources"] if source["provider"] in names]
    flags = [f"{names[each['provider']]}={each['path']}" for each in sources if Path(each["path"]) != conf_folder()]
    name = context["job"]["config_name"]
    return flags if name == "config" else [*flags, f"--config-name={name}"]


def _attempt(
    request: composing.Request,
    started: float,
    job_name: str | None,
    continues: bool,
    sweeping: bool,
    judge: Callable[[int, Mapping[str, float]], bool] | None,
) -> dict[str, Any]:
    """Trains the run and returns its results. A sweep's trial that fails or is pruned returns an empty dictionary."""
    is_first_trial = "lm.launch.run" not in sys.modules
    with startup.without_full_collections(), one_line_errors():
        from lm.launch.run import train  # it imports Lightning, which --help does not need
        from lm.launch.settling import settle
        from lm.settings.resolving import Resolution

        if is_first_trial:  # in a later trial, freezing would keep the previous trial's garbage
            gc.freeze()

    settings: Settings = {}
    try:
        resolution = Resolution(request, continues)
        settings = resolution.settings
        config, corpus = settle(resolution.config(), started)
        return train(config, request.folder, started, job_name=job_name, corpus=corpus, judge=judge)
    except Pruned:
        return {}
    except Interrupted as interruption:
        if sweeping and is_first_process():
            with contextlib.suppress(OSError):  # The terminal may have hung up.
                print(f"Finish the whole sweep with resume={HydraConfig.get().sweep.dir}", file=sys.stderr)
        sys.exit(interruption.exit_code)
    except Exception as error:
        if sweeping:
            _record_failure(RunFolder(request.folder, job_name), settings, error)
            return {}
        message = explain(error)
        if message is None:
            raise
        sys.exit(f"error: {message}")  # exit here, since Hydra would add lines to an exception
    finally:
        with contextlib.suppress(OSError):
            request.folder.rmdir()


def _record_failure(run: RunFolder, settings: Settings, error: Exception) -> None:
    """Prints a trial's error, and gives a trial that was refused a row in the sweep's table and in HParams."""
    message = explain(error)
    if message is None:
        traceback.print_exception(error)
        message = repr(error)
    print(f"error: trial {run.path.name}: {message}", file=sys.stderr)
    # A folder with files holds either the run's own record or the user's files.
    if any(run.path.glob("*")) or not is_first_process():
        return
    run.write_config(settings)
    run.report(status="failed", error=message)
    if "tensorboard" in (settings.get("logger") or {}):
        from lm.tracking import hparams

        hparams.write_row(run.path / "tensorboard", run.results)
