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
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import hydra
import psutil
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from lm.launch import arguments
from lm.system.errors import UserError, explain, one_line_errors


def main(argv: Sequence[str] | None = None) -> None:
    atexit.register(gc.freeze)  # or Python's last collection adds a second to every run
    with one_line_errors():
        line = arguments.prepare(sys.argv[1:] if argv is None else argv)
        OmegaConf.register_new_resolver("label", arguments.label, replace=True)
        logging.getLogger("matplotlib").setLevel(logging.WARNING)  # Hydra would print its every remark
        warnings.filterwarnings("ignore", module=r"(optuna|hydra_plugins)\..*")
        application = hydra.main(str(arguments.conf_folder()), "config", version_base="1.3")(job)
        # With HYDRA_FULL_ERROR, Hydra raises errors in place of printing them at length.
        with (
            mock.patch.object(sys, "argv", [sys.argv[0], *line.flags, *line.overrides]),
            mock.patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
        ):
            try:
                application()
            except (HydraException, OmegaConfBaseException) as error:
                first = str(error).strip().splitlines()[0]
                plugin = "hydra/sweeper" in first or "hydra/launcher" in first
                raise UserError(
                    f"{first}; {'install the `sweeps` extra' if plugin else 'see train.py --help'}"
                ) from error


def job(composed: DictConfig) -> float:
    """One run or trial. Returns the validation perplexity, which Optuna minimises."""
    context = HydraConfig.get()
    sweeping = context.mode == RunMode.MULTIRUN
    # A single run's time includes starting Python.
    started = time.monotonic() - (0 if sweeping else time.time() - psutil.Process().create_time())
    runtime: Any = OmegaConf.to_container(context.runtime, resolve=False)  # a path may contain ${
    folder, settings = Path(runtime["output_dir"]), None

    from lm.launch.pacing import Interrupted
    from lm.launch.run import train

    try:
        settings = _settings(composed, list(context.overrides.task), folder)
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
            folder.rmdir()  # Hydra makes it before a run can be refused


def _settings(composed: DictConfig, overrides: list[str], folder: Path) -> dict[str, Any]:
    from lm.launch import resuming

    settings: Any = OmegaConf.to_container(composed, resolve=True)
    for section, key in ((settings.get("data") or {}, "path"), (settings, "init_from")):
        if section.get(key) is not None:
            section[key] = os.path.abspath(os.path.expanduser(str(section[key])))
    overridden = [arguments.key_of(override) for override in overrides]
    if settings["resume"] is not None:
        return resuming.resumed_settings(folder, settings, overridden)
    if settings["init_from"] is not None:
        resuming.adopt_architecture(settings, overridden)
    return dict(settings)


def _record_failure(folder: Path, settings: dict[str, Any] | None, error: Exception) -> None:
    """A trial that was refused still gets a row in the sweep's table."""
    from lm.runs.folder import RunFolder

    if (message := explain(error)) is None:
        traceback.print_exception(error)
    print(f"error: trial {folder.name}: {message or repr(error)}", file=sys.stderr)
    if not (folder / "config.yaml").exists():
        run = RunFolder(folder)
        run.write_config(settings or {})
        run.report(status="failed", error=message or repr(error))


class SweepSummary(Callback):
    """Ends a sweep with its trials, best first. The exit status is 1 if none finished."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        from lm.runs.compare import find_runs, table

        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*/results.json")):
            runs = find_runs([folder])
            print(table(runs))
            if sys.exception() is None and not any(run.status == "finished" for run in runs):
                sys.exit(1)
