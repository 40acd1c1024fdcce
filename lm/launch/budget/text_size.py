"""Carries out `model=auto`, the default: `quick`, with more epochs and more dropout on a small text."""

import sys
from collections.abc import Collection
from dataclasses import replace

from lm.cluster.slurm import is_first_process
from lm.launch.budget import scaling
from lm.launch.budget.open_keys import SCALED_PRESET, is_scaled, open_keys
from lm.training import Config
from lm.training.initialisation import training_corpus


def fit_to_text(config: Config, typed: Collection[str]) -> Config:
    """Chooses the keys that the user has left open from the text's size alone, and prints them as overrides."""
    recipe = replace(config.model, name=SCALED_PRESET)
    config = replace(config, model=recipe)
    if not is_scaled(recipe) or config.minutes is not None or config.init_from is not None:
        return config
    tokens = len(training_corpus(config).ids["train"])
    if not scaling.is_small(tokens):
        return config

    keys = open_keys(config, typed)
    epochs = scaling.default_epochs(tokens) if "epochs" in keys else max(config.trainer.max_epochs or 0, 0)
    epochs = epochs or recipe.epochs
    step_tokens = recipe.batch_size * recipe.bptt * config.trainer.accumulate_grad_batches
    fitting = {"epochs": epochs, **scaling.regularisers(tokens, epochs, tokens / step_tokens, recipe.lr)}
    chosen = {key: value for key, value in fitting.items() if key in keys}
    if not recipe.has_recurrent_matrix:
        chosen.pop("weight_drop", None)
    if is_first_process():
        overrides = [f"model={SCALED_PRESET}", *(f"model.{key}={value}" for key, value in chosen.items())]
        print(f"For a text of {tokens:,} tokens the recipe is: {' '.join(overrides)}", file=sys.stderr)
    return replace(config, model=replace(recipe, **chosen))  # type: ignore[arg-type]
