"""Fills in the settings that depend on the machine, the model's parts, the text or the time budget."""

import functools
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from lm.data.corpus import Corpus
from lm.launch.budget import planning, text_size
from lm.launch.fitting import fit_to_parts
from lm.launch.sizing import fit_to_parameters
from lm.settings.composing import compose_request
from lm.settings.resolving import Resolution
from lm.training import Config
from lm.training.first_text import training_corpus


class Settled(NamedTuple):
    config: Config
    corpus: Callable[[], Corpus]  # loads the text at its first call


def settle(config: Config, started: float) -> Settled:
    """Returns the configuration as the run will use it. A time budget counts from `started`, a `time.monotonic()`."""
    corpus = functools.cache(functools.partial(training_corpus, config))
    trainer = config.trainer.for_this_machine()
    config = replace(config, trainer=trainer, model=fit_to_parts(config.model, config.given_keys))
    if config.resume is not None:
        return Settled(config, corpus)
    if config.model.name == "auto":
        config = text_size.fit_to_text(config, corpus)
    is_sized = config.rerun is not None and not any(key.startswith(("model", "data")) for key in config.given_keys)
    if config.model.parameters is not None and not is_sized:
        config = fit_to_parameters(config, corpus)
    if config.minutes is not None:
        config = planning.fit_to_minutes(config, corpus(), started)
    return Settled(config, corpus)


def config_for(overrides: Sequence[str]) -> Config:
    """Returns the configuration that train.py would use with these overrides."""
    return settle(Resolution(compose_request(overrides)).config(), time.monotonic()).config
