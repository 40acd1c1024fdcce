"""Turns a request's settings into the `Config` of its run, with what its parts, this machine and any budget decide."""

import dataclasses
import time
from collections.abc import Sequence

from lm.launch.budget import planning, text_size
from lm.launch.fitting import fit_to_parts
from lm.launch.sizing import fit_to_parameters
from lm.runs.settings import Settings
from lm.settings.arguments import key_of
from lm.settings.composing import compose_request
from lm.settings.resolving import run_settings
from lm.system.errors import UserError
from lm.training import Config


def run_config(settings: Settings, overrides: Sequence[str], started: float) -> Config:
    """Parses the settings that `overrides` gave. A time budget runs from `started`, a reading of `time.monotonic`."""
    config = Config.from_settings(settings)
    config = dataclasses.replace(config, trainer=config.trainer.for_this_machine())
    typed = [key_of(override) for override in overrides]
    _check_nothing_typed_is_overruled(settings, config, typed)
    config = dataclasses.replace(config, model=fit_to_parts(config.model, typed))
    if config.resume is not None:
        return config
    if config.model.name == "auto":
        config = text_size.fit_to_text(config, typed)
    is_sized = config.rerun is not None and not any(key.startswith(("model", "data")) for key in typed)
    if config.model.parameters is not None and not is_sized:
        config = fit_to_parameters(config, typed)
    if config.minutes is not None:
        config = planning.fit_to_minutes(config, typed, started)
    return config


def _check_nothing_typed_is_overruled(settings: Settings, config: Config, typed: Sequence[str]) -> None:
    if "model.block" in typed and settings["model"]["block"] != config.model.block:
        raise UserError("model.block=plain holds only recurrent layers, without model.mlp or model.conv; drop it")
    if "model.num_layers" in typed and settings["model"]["num_layers"] != config.model.num_layers:
        raise UserError(f"model.layer lists {config.model.num_layers} layers; raise model.num_layers, or drop it")


def config_for(overrides: Sequence[str]) -> Config:
    """Returns the configuration that train.py would use with these overrides."""
    request = compose_request(overrides)
    return run_config(run_settings(request), request.overrides, time.monotonic())
