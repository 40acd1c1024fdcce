"""Implements the default, `model=auto`, which scales the `quick` preset to the size of the text."""

import sys
from collections.abc import Callable
from dataclasses import replace

from lm.cluster.slurm import is_first_process
from lm.data.corpus import Corpus
from lm.launch.budget import scaling
from lm.launch.budget.open_keys import SCALED_PRESET, is_scaled, with_choices
from lm.training import Config
from lm.training.config import Recipe
from lm.training.epochs import epochs_of
from lm.training.optim.schedule import schedule_epochs


def fit_to_text(config: Config, corpus: Callable[[], Corpus]) -> Config:
    """Chooses the keys that the user has left open from the text's size alone, and prints them as overrides."""
    recipe = replace(config.model, name=SCALED_PRESET)
    config = replace(config, model=recipe)
    if not is_scaled(recipe) or config.minutes is not None or config.init_from is not None:
        return config
    tokens = len(corpus().ids["train"])
    is_large = config.scale_up and scaling.is_large(tokens)
    if not scaling.is_small(tokens) and not is_large:
        return config

    config = with_choices(config, {"epochs": scaling.default_epochs(tokens), **scaling.batches(tokens)})
    if is_large:
        config = with_choices(config, {"hidden_size": scaling.default_width(tokens)})
        width = config.model.hidden_size
        config = with_choices(config, {"lr": scaling.rate(width, tokens), **scaling.shape(width)})
    epochs = schedule_epochs(config.model, config.trainer.max_epochs)
    step_tokens = epochs_of(config, corpus()).window_tokens * config.trainer.accumulate_grad_batches
    config = with_choices(config, scaling.regularisers(tokens, epochs, tokens / step_tokens, config.model.lr))
    _print_choice(recipe, config.model, tokens)
    return config


def _print_choice(given: Recipe, chosen: Recipe, tokens: int) -> None:
    changed = [key for key in scaling.KEYS if getattr(chosen, key) != getattr(given, key)]
    if changed and is_first_process():
        overrides = [f"model={SCALED_PRESET}", *(f"model.{key}={getattr(chosen, key)}" for key in changed)]
        print(f"For a text of {tokens:,} tokens the recipe is: {' '.join(overrides)}", file=sys.stderr)
