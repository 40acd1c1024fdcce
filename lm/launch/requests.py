"""From a composed request to all the settings of its run, with those that `minutes=` chooses."""

import time
from collections.abc import Sequence

from lm.launch.budget import planning
from lm.runs.settings import Settings
from lm.settings.arguments import key_of
from lm.settings.composing import Request, compose_request, run_settings


def settings_of(request: Request, started: float, continues: bool = False) -> Settings:
    """Returns the request's settings. A time budget runs from `started`, on the clock of `time.monotonic`."""
    settings = run_settings(request, continues)
    if settings.get("minutes") is not None and settings["resume"] is None:
        planning.fit_to_minutes(settings, [key_of(override) for override in request.overrides], started)
    return settings


def settings_for(overrides: Sequence[str]) -> Settings:
    """Returns the settings that train.py would use with these overrides."""
    return settings_of(compose_request(overrides), time.monotonic())
