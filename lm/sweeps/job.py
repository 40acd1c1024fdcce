"""Defines the function that Hydra calls for a single run, and for each trial of a sweep."""

import contextlib
import gc
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import psutil
from hydra.conf import HydraConf
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lm.cluster.signals import Interrupted
from lm.cluster.slurm import is_first_process
from lm.runs.finding import Run
from lm.runs.folder import RunFolder
from lm.runs.settings import Settings, conf_folder
from lm.settings import arguments, attempts, composing
from lm.sweeps import parallel, studies
from lm.system import startup
from lm.system.errors import explain, one_line_errors


def job(composed: DictConfig) -> float:
    """Carries out one run or trial, and returns the figure that Optuna minimises."""
    context = HydraConfig.get()
    sweeping = context.mode == RunMode.MULTIRUN
    is_search = sweeping and "sampler" in context.sweeper
    started = time.monotonic() if sweeping else _start_of_process()
    request, origin = _request_and_origin(composed, context, sweeping)
    varied_keys = _varied_keys(request, context) if sweeping else []
    if is_search:
        with one_line_errors():
            studies.check_one_text(varied_keys)
    measure = studies.measure_for(varied_keys)

    # A resumed sweep or a requeued job may have been here before.
    earlier = None if composed.get("resume") else attempts.earlier_attempt(request.folder, origin)
    if earlier is not None:
        figure = _final_figure(earlier, measure, is_search)
        if figure is not None:
            return figure
    continues = earlier is not None and not attempts.was_refused(earlier)
    if earlier is not None and not continues and is_first_process():
        attempts.forget(earlier)

    with parallel.trial_is_running:
        results = _attempt(request, started, origin and origin.name, continues, sweeping)
    figure = studies.objective(results, measure)
    if is_search and results and is_first_process():
        studies.note_told_figure(request.folder, figure)
    return figure


def _start_of_process() -> float:
    """Returns when this process started, by `time.monotonic`, since a single run's time includes starting Python."""
    age = time.time() - psutil.Process().create_time()
    return time.monotonic() - age


def _request_and_origin(
    composed: DictConfig, context: HydraConf, sweeping: bool
) -> tuple[composing.Request, attempts.Origin | None]:
    unresolved: Any = OmegaConf.to_container(context, resolve=False)  # a path may contain ${
    folder = Path(unresolved["runtime"]["output_dir"])
    main = next(source for source in unresolved["runtime"]["config_sources"] if source["provider"] == "main")
    request = composing.Request(composed, unresolved["overrides"]["task"], folder, Path(main["path"]))
    if sweeping:
        return request, attempts.trial_origin(context.job.num, unresolved["job"]["override_dirname"])
    return request, attempts.job_origin(request.overrides)


def _config_flags() -> list[str]:
    """Returns the flags with which this command has named configuration files of the user's own."""
    context: Any = OmegaConf.to_container(HydraConfig.get(), resolve=False)
    names = {"main": "--config-path", "command-line": "--config-dir"}
    sources = [source for source in context["runtime"]["config_sources"] if source["provider"] in names]
    flags = [f"{names[each['provider']]}={each['path']}" for each in sources if Path(each["path"]) != conf_folder()]
    name = context["job"]["config_name"]
    return flags if name == "config" else [*flags, f"--config-name={name}"]


def _varied_keys(request: composing.Request, context: HydraConf) -> list[str]:
    fixed_keys = context.job.config.override_dirname.exclude_keys
    return [key for key in map(arguments.key_of, request.overrides) if key not in fixed_keys]


def _final_figure(earlier: Run, measure: str, is_search: bool) -> float | None:
    """Returns the earlier attempt's final figure, or None if that attempt should be continued or retried."""
    told = studies.told_figure(earlier.path) if is_search else None
    if told is not None:
        return told
    if attempts.announce_if_over(earlier, is_search):
        return studies.objective(earlier.results, measure)
    return None


def _attempt(
    request: composing.Request, started: float, origin: str | None, continues: bool, sweeping: bool
) -> dict[str, Any]:
    """Trains the run and returns its results. A sweep's trial that fails returns an empty dictionary."""
    is_first_trial = "lm.launch.run" not in sys.modules
    with startup.without_full_collections(), one_line_errors():
        from lm.launch.requests import run_config
        from lm.launch.run import train  # it imports Lightning, which --help does not need
        from lm.settings.resolving import run_settings

        if is_first_trial:  # in a later trial, freezing would keep the previous trial's garbage
            gc.freeze()

    settings = None
    try:
        settings = run_settings(request, continues)
        config = run_config(settings, request.overrides, started)
        return train(config, request.folder, started, origin=origin, overrides=[*_config_flags(), *request.overrides])
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        if sweeping:
            _record_failure(RunFolder(request.folder, origin), settings or {}, error)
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
    if (run.path / "config.yaml").exists() or not is_first_process():
        return
    run.write_config(settings)
    run.report(status="failed", error=message)
    if "tensorboard" in (settings.get("logger") or {}):
        from lm.tracking import hparams

        hparams.write_row(run.path / "tensorboard", settings, run.results)
