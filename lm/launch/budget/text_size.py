"""Carries out `model=auto`, the default: `quick`, with more epochs and more dropout on a small text."""

import sys
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from lm.cluster.slurm import is_first_process
from lm.data.corpus import Corpus
from lm.launch.budget import scaling
from lm.launch.budget.open_keys import SCALED_PRESET, is_scaled, open_keys
from lm.training import Config
from lm.training.epochs import epochs_of
from lm.training.optim.schedule import schedule_epochs

_TINY_TEXT_TOKENS = 150_000
_BATCH_OF_A_TINY_TEXT = 16  # half of `quick`'s, with which such a text would give too few steps


def fit_to_text(config: Config, corpus: Callable[[], Corpus]) -> Config:
    """Chooses the keys that the user has left open from the text's size alone, and prints them as overrides."""
    recipe = replace(config.model, name=SCALED_PRESET)
    config = replace(config, model=recipe)
    if not is_scaled(recipe) or config.minutes is not None or config.init_from is not None:
        return config
    tokens = len(corpus().ids["train"])
    if not scaling.is_small(tokens):
        return config

    keys = open_keys(config)
    given_epochs = schedule_epochs(recipe, config.trainer.max_epochs)
    epochs = scaling.default_epochs(tokens) if "epochs" in keys else given_epochs
    batch_size = recipe.batch_size
    is_batch_open = "model.batch_size" not in config.given_keys and batch_size == 2 * _BATCH_OF_A_TINY_TEXT
    if tokens < _TINY_TEXT_TOKENS and is_batch_open:
        batch_size = _BATCH_OF_A_TINY_TEXT
        keys.add("batch_size")
    window_tokens = epochs_of(replace(config, model=replace(recipe, batch_size=batch_size)), corpus()).window_tokens
    steps_in_a_pass = tokens / (window_tokens * config.trainer.accumulate_grad_batches)
    fitting: dict[str, Any] = {"epochs": epochs, "batch_size": batch_size}
    fitting |= scaling.regularisers(tokens, epochs, steps_in_a_pass, recipe.lr)
    chosen = {key: value for key, value in fitting.items() if key in keys}
    if not recipe.has_recurrent_matrix:
        chosen.pop("weight_drop", None)
    if chosen and is_first_process():
        overrides = [f"model={SCALED_PRESET}", *(f"model.{key}={value}" for key, value in chosen.items())]
        print(f"For a text of {tokens:,} tokens the recipe is: {' '.join(overrides)}", file=sys.stderr)
    return replace(config, model=replace(recipe, **chosen))
