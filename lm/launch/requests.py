"""Turns a request's settings into the `Config` of its run, with what this machine and `minutes=` decide."""

import dataclasses
import time
from collections.abc import Sequence

from lm.launch.budget import planning
from lm.runs.settings import Settings
from lm.settings.arguments import key_of
from lm.settings.composing import compose_request, run_settings
from lm.training import Config


def run_config(settings: Settings, overrides: Sequence[str], started: float) -> Config:
    """Parses the settings that `overrides` gave. A time budget runs from `started`, a reading of `time.monotonic`."""
    config = Config.from_settings(settings)
    config = dataclasses.replace(config, trainer=config.trainer.for_this_machine())
    if config.minutes is None or config.resume is not None:
        return config
    return planning.fit_to_minutes(config, [key_of(override) for override in overrides], started)


def config_for(overrides: Sequence[str]) -> Config:
    """Returns the configuration that train.py would use with these overrides."""
    request = compose_request(overrides)
    return run_config(run_settings(request), request.overrides, time.monotonic())
