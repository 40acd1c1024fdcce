"""`python train.py`: Hydra composes the settings, and `run.train` does the rest."""

import atexit
import contextlib
import gc
import logging
import math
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

from lm.launch import arguments, composing
from lm.launch.signals import Interrupted
from lm.runs.compare import find_runs, table
from lm.runs.folder import RunFolder, removing_unused
from lm.runs.settings import Settings, conf_folder
from lm.system import startup
from lm.system.environment import environment_with
from lm.system.errors import explain, one_line_errors


def main(argv: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # or Python's last collection adds a second to every run
    os.environ.update(startup.before_torch())
    with one_line_errors():
        line = arguments.prepare(sys.argv[1:] if argv is None else argv)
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
    """One run or trial. Returns the validation perplexity, which Optuna minimises."""
    context = HydraConfig.get()
    sweeping = context.mode == RunMode.MULTIRUN
    started = time.monotonic()
    if not sweeping:  # a single run's time includes starting Python
        started -= time.time() - psutil.Process().create_time()
    runtime: Any = OmegaConf.to_container(context.runtime, resolve=False)  # a path may contain ${
    folder = Path(runtime["output_dir"])
    settings = None

    with startup.without_full_collections():
        from lm.launch.run import train  # it imports Lightning, which --help does not need

        gc.freeze()

    try:
        settings = composing.run_settings(composed, list(context.overrides.task), folder, started)
        return float(train(settings, folder, started)["valid_ppl"] or math.inf)
    except Interrupted as interruption:
        sys.exit(interruption.exit_code)
    except Exception as error:
        if not sweeping:
            with one_line_errors():  # here, or Hydra would add lines of its own
                raise
        _record_failure(folder, settings, error)
        return math.inf
    finally:
        with contextlib.suppress(OSError):
            folder.rmdir()


def _record_failure(folder: Path, settings: Settings | None, error: Exception) -> None:
    """A trial that was refused still gets a row in the sweep's table."""
    message = explain(error)
    if message is None:
        traceback.print_exception(error)
        message = repr(error)
    print(f"error: trial {folder.name}: {message}", file=sys.stderr)
    if not (folder / "config.yaml").exists():
        run = RunFolder(folder)
        run.write_config(settings or {})
        run.report(status="failed", error=message)


class SweepSummary(Callback):
    """Ends a sweep with its trials, best first. The exit status is 1 if none finished."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*/results.json")):
            runs = find_runs([folder])
            print(table(runs))
            if sys.exception() is None and not any(run.status == "finished" for run in runs):
                sys.exit(1)
