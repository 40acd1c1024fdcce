"""Prints a sweep's table of trials when it ends."""

import contextlib
import sys
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig

from lm.tracking.compare import table
from lm.tracking.ranking import find_runs, rankings


class SweepSummary(Callback):
    """Prints a sweep's trials at its end, best first. The exit status is 1 if none finished."""

    def on_multirun_end(self, config: DictConfig, **kwargs: Any) -> None:
        folder = Path(config.hydra.sweep.dir)
        if any(folder.glob("*/results.json")):
            runs = find_runs([folder])
            print(table(runs))
            if any(run.status == "interrupted" for run in runs) or sys.exception() is not None:
                with contextlib.suppress(OSError):
                    print(f"Finish the sweep with resume={folder}", file=sys.stderr)
            if sys.exception() is None and not any(run.status == "finished" for run in runs):
                sys.exit(1)
            if sys.exception() is None and "sampler" in config.hydra.sweeper and len(rankings(runs)) > 1:
                sys.exit("error: the trials validated on different texts, so the search has no best; search on one")
