"""Registers wordlm's sweeper with Hydra, which looks for plugins only in the `hydra_plugins` package.

Every Hydra program imports this file, so wordlm itself is imported only when a sweep starts.
"""

from typing import Any

from hydra.core.plugins import Plugins
from hydra.plugins.sweeper import Sweeper
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


class SearchSweeper(Sweeper):
    def __init__(self, **options: Any) -> None:
        """Ignores the options, since `setup` gets them with the whole configuration."""

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        self.config = config
        self.launcher = Plugins.instance().instantiate_launcher(hydra_context, task_function, config)

    def sweep(self, arguments: list[str]) -> None:
        from lm.sweeps.sweeper import sweep

        assert self.config is not None and self.launcher is not None
        sweep(self.config, self.launcher, arguments)
