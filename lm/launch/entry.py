"""`python train.py`: Hydra composes the settings, and `run.train` does the rest."""

import atexit
import contextlib
import gc
import logging
import os
import sys
import time
import traceback
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from lm.launch import arguments, composing, origins, parallel, studies, sweeps
from lm.launch.signals import Interrupted
from lm.runs.compare import table
from lm.runs.finding import find_runs
from lm.runs.folder import RunFolder, removing_unused
from lm.runs.ranking import rankings
from lm.runs.settings import Settings, conf_folder
from lm.system import startup
from lm.system.environment import environment_with
from lm.system.errors import explain, one_line_errors, warn


def main(argv: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # or Python's last collection adds a second to every run
    os.environ.update(startup.before_torch())
    with one_line_errors():
        line = arguments.prepare(sweeps.expand_resume(sys.argv[1:] if argv is None else argv))
        composing.register_resolvers()
        logging.getLogger("matplotlib").setLevel(logging.WARNING)  # Hydra would print its every remark
        warnings.filterwarnings("ignore", module=r"(optuna|hydra_plugins)\..*")
        application = hydra.main(str(conf_folder()), "config", version_base="1.3")(job)
        with (
            _command_line([*line.flags, *line.overrides]),
            environment_with(HYDRA_FULL_ERROR="1"),  # Hydra then raises errors, in place of printing them at length
            removing_unused(line.folder),  # Hydra makes it before a run can be refused
            composing.one_line_hydra_errors(),
        ):
            application()


@contextlib.contextmanager
def _command_line(words: list[str]) -> Iterator[None]:
    """`hydra.main` reads nothing but `sys.argv`."""
    original = sys.argv
    sys.argv = [original[0], *words]
    try:
        yield
    finally:
        sys.argv = original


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


class SweepSummary(Callback):
    """Ends a sweep with its trials, best first. The exit status is 1 if none finished."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*/results.json")):
            runs = find_runs([folder])
            print(table(runs))
            if "sampler" in config.hydra.sweeper and len(rankings(runs)) > 1:
                warn("the trials validated on different texts, which Optuna cannot rank; search on one text at a time")
            if any(run.status == "interrupted" for run in runs) or sys.exception() is not None:
                with contextlib.suppress(OSError):
                    print(f"Finish the sweep with resume={folder}", file=sys.stderr)
            if sys.exception() is None and not any(run.status == "finished" for run in runs):
                sys.exit(1)
