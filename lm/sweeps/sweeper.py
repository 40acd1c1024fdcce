"""Runs `experiment=optuna` and `experiment=study` on any of Hydra's launchers."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from hydra.plugins.launcher import Launcher
from omegaconf import DictConfig

from lm.cluster import slurm
from lm.runs.monitor import Monitor
from lm.runs.reading import Run
from lm.system.errors import UserError


def check(config: DictConfig, overrides: Sequence[str]) -> None:
    """Refuses a search that cannot be run or ranked, before anything is written."""
    if importlib.util.find_spec("optuna") is None:
        raise UserError("a search needs Optuna; install the `sweeps` extra")
    if slurm.tasks() > 1 or not slurm.is_first_process():
        raise UserError(
            "a search must be started by a single process; start it once, and use trainer.devices or experiment=slurm"
        )
    from lm.sweeps.options import Options
    from lm.sweeps.space import Space
    from lm.sweeps.study import check_contestants

    options = Options.of(config.hydra.sweeper, Path(config.hydra.sweep.dir))
    monitor = _monitor_of(config)
    if not options.direction.startswith(monitor.mode):
        raise UserError(
            f"hydra.sweeper.direction would search for the worst {monitor.tag}; drop it, or give monitor_mode="
        )
    options.sampler(0)
    options.pruner()
    if options.address is not None:
        options.storage()
    shared = overrides if options.seeds is None else check_contestants(options, overrides)
    Space.of([*options.params, *shared]).figure(monitor)


def sweep(config: DictConfig, launcher: Launcher, overrides: Sequence[str]) -> None:
    import optuna

    from lm.sweeps.one_search import run_search
    from lm.sweeps.options import Options
    from lm.sweeps.study import Study

    def launch(jobs: Sequence[Sequence[str]], first_number: int) -> list[Run]:
        return [job.return_value for job in launcher.launch(jobs, first_number)]

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    options = Options.of(config.hydra.sweeper, Path(config.hydra.sweep.dir))
    name = config.hydra.sweeper.sweep_name
    if options.seeds is None:
        run_search(options, name, overrides, _monitor_of(config), launch)
    else:
        Study(options, name, overrides, _monitor_of(config), config.seed, launch).run()


def _monitor_of(config: DictConfig) -> Monitor:
    return Monitor.of({key: config.get(key) for key in ("monitor", "monitor_mode")})
