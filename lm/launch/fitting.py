"""Removes the settings that a recipe's layers and head do not support. One that the user gave is an error."""

import sys
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from lm.cluster.slurm import is_first_process
from lm.model import parts, predicting, sizes
from lm.model.layers import RECURRENT
from lm.system.errors import UserError
from lm.training.config import Recipe
from lm.training.initialisation import words_bias

_TRIAL_VOCABULARY = 10_007  # large enough for a head that splits its words into clusters


class _Change(NamedTuple):
    value: Any
    reason: str


def fit_to_parts(recipe: Recipe, given: Collection[str]) -> Recipe:
    """Returns the recipe without the settings that its layers and head do not support. `given` has the user's keys."""
    layers = [name for name in dict.fromkeys(recipe.layer_names) if name != RECURRENT]
    recipe = replace(
        recipe,
        layer_args=_taken_arguments("model.layer_args", recipe.layer_args, layers, given),
        head_args=_taken_arguments("model.head_args", recipe.head_args, [recipe.head], given),
    )
    recipe = _changed(recipe, _changes_for_head(recipe), given)
    if recipe.unigram_bias and recipe.head in recipe.own_parts:
        head = sizes.outline(recipe, _TRIAL_VOCABULARY).head
        if words_bias(head, _TRIAL_VOCABULARY) is None:
            change = _Change(False, f"{recipe.head} has no `bias` with a value for each word")
            recipe = _changed(recipe, {"unigram_bias": change}, given)
    return recipe


def _changes_for_head(recipe: Recipe) -> dict[str, _Change]:
    head = parts.class_of(recipe.head)
    way = predicting.training_way(head)
    changes = {}
    if not parts.takes(head, "embedding"):
        changes["tied"] = _Change(False, f"{recipe.head} takes no `embedding`")
    elif parts.needs(head, "embedding"):
        changes["tied"] = _Change(True, f"{recipe.head} needs the `embedding`")
    if way is None or not parts.takes(way, "candidates"):
        changes["sampled_words"] = _Change(0, f"{recipe.head} has no loss that takes `candidates`")
    if way is None or not parts.takes(way, "adversarial"):
        changes["adversarial"] = _Change(0.0, f"{recipe.head} has no loss that takes `adversarial`")
    return changes


def _changed(recipe: Recipe, changes: dict[str, _Change], given: Collection[str]) -> Recipe:
    for name, change in changes.items():
        if getattr(recipe, name) != change.value:
            _drop(f"model.{name}", getattr(recipe, name), change.reason, was_given=f"model.{name}" in given)
    return replace(recipe, **{name: change.value for name, change in changes.items()})


def _taken_arguments(key: str, arguments: dict[str, Any], takers: list[str], given: Collection[str]) -> dict[str, Any]:
    """Returns those of the arguments that one of the parts takes."""
    taken = {name: value for name, value in arguments.items() if any(parts.accepts(part, name) for part in takers)}
    for name in arguments.keys() - taken.keys():
        offers = [f"{part} takes {', '.join(parts.argument_names(part)) or 'none'}" for part in takers]
        reason = " and ".join(offers) or f"{RECURRENT} takes none"
        _drop(f"{key}.{name}", arguments[name], reason, was_given=key in given or f"{key}.{name}" in given)
    return taken


def _drop(key: str, value: object, reason: str, was_given: bool) -> None:
    setting = f"{key}={str(value).lower() if isinstance(value, bool) else value}"
    if was_given:
        raise UserError(f"{setting} cannot be honoured, since {reason}; drop it")
    if is_first_process():
        print(f"The preset's {setting} is dropped, since {reason}.", file=sys.stderr)
