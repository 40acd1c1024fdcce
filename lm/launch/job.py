"""What Hydra calls for a single run, and for each trial of a sweep."""

import contextlib
import gc
import sys
import time
import traceback
from pathlib import Path
from typing import Any

import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lm.launch import arguments, composing, origins, parallel, studies, sweeps
from lm.launch.signals import Interrupted
from lm.runs.folder import RunFolder
from lm.runs.settings import Settings
from lm.system import startup
from lm.system.errors import explain, one_line_errors


def job(composed: DictConfig) -> float:
    """One run or trial. Returns the figure that Optuna minimises."""
    context = HydraConfig.get()
    sweeping = context.mode == RunMode.MULTIRUN
    started = time.monotonic()
    if not sweeping:  # a single run's time includes starting Python
        started -= time.time() - psutil.Process().create_time()
    unresolved: Any = OmegaConf.to_container(context, resolve=False)  # a path may contain ${
    folder = Path(unresolved["runtime"]["output_dir"])
    request = composing.Request(composed, unresolved["overrides"]["task"], folder)
    origin = origins.job_origin(request.overrides)
    if sweeping:
        origin = origins.trial_origin(context.job.num, unresolved["job"]["override_dirname"])
    earlier = None if composed.get("resume") else origins.earlier_attempt(folder, origin)
    is_search = sweeping and "sampler" in context.sweeper
    fixed_keys = context.job.config.override_dirname.exclude_keys
    varied_keys = [key for key in map(arguments.key_of, request.overrides) if sweeping and key not in fixed_keys]
    measure = studies.measure_for(varied_keys)
    if is_search and (told := studies.told_figure(folder)) is not None and earlier is not None:
        return told
    if earlier is not None and origins.is_over(earlier, is_search):
        return studies.objective(earlier.results, measure)
    if earlier is not None and origins.was_refused(earlier):
        if sweeps.is_first_process():
            origins.forget(earlier)
        earlier = None

    with parallel.trial_is_running:
        results = _attempt(request, started, origin and origin.name, earlier is not None, sweeping)
    figure = studies.objective(results, measure)
    if is_search and results and sweeps.is_first_process():
        studies.note_told_figure(folder, figure)
    return figure


def _attempt(
    request: composing.Request, started: float, origin: str | None, continues: bool, sweeping: bool
) -> dict[str, Any]:
    """The run's results; none for a trial that fails."""
    is_first_trial = "lm.launch.run" not in sys.modules
    with startup.without_full_collections():
        from lm.launch.run import train  # it imports Lightning, which --help does not need

        if is_first_trial:  # later it would keep the last trial's garbage
            gc.freeze()

    settings = None
    try:
        settings = composing.run_settings(request, started, continues)
        return train(settings, request.folder, started, origin=origin)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        if not sweeping:
            with one_line_errors():  # here, or Hydra would add lines of its own
                raise
        _record_failure(RunFolder(request.folder, origin), settings or {}, error)
        return {}
    finally:
        with contextlib.suppress(OSError):
            request.folder.rmdir()


def _record_failure(run: RunFolder, settings: Settings, error: Exception) -> None:
    """A trial that was refused still gets a row in the sweep's table, and in HParams."""
    message = explain(error)
    if message is None:
        traceback.print_exception(error)
        message = repr(error)
    print(f"error: trial {run.path.name}: {message}", file=sys.stderr)
    if (run.path / "config.yaml").exists() or not sweeps.is_first_process():
        return
    run.write_config(settings)
    run.report(status="failed", error=message)
    if "tensorboard" in (settings.get("logger") or {}):
        from lm.runs import hparams

        hparams.write_row(run.path / "tensorboard", settings, run.results)
