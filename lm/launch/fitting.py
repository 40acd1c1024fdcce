"""Fits a recipe to its layers and head. What a preset set in vain lapses, and what the user typed is refused."""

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


def fit_to_parts(recipe: Recipe, typed: Collection[str]) -> Recipe:
    """Returns the recipe without the settings that its parts cannot honour. `typed` has the keys that the user gave."""
    layers = [name for name in dict.fromkeys(recipe.layer_names) if name != RECURRENT]
    recipe = replace(
        recipe,
        layer_args=_taken_arguments("model.layer_args", recipe.layer_args, layers, typed),
        head_args=_taken_arguments("model.head_args", recipe.head_args, [recipe.head], typed),
    )
    recipe = _changed(recipe, _changes_for_head(recipe), typed)
    if recipe.unigram_bias and recipe.head in recipe.own_parts:
        head = sizes.outline(recipe, _TRIAL_VOCABULARY).head
        if words_bias(head, _TRIAL_VOCABULARY) is None:
            change = _Change(False, f"{recipe.head} has no `bias` with a value for each word")
            recipe = _changed(recipe, {"unigram_bias": change}, typed)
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


def _changed(recipe: Recipe, changes: dict[str, _Change], typed: Collection[str]) -> Recipe:
    for name, change in changes.items():
        if getattr(recipe, name) != change.value:
            _lapse(f"model.{name}", getattr(recipe, name), change.reason, is_typed=f"model.{name}" in typed)
    return replace(recipe, **{name: change.value for name, change in changes.items()})


def _taken_arguments(key: str, arguments: dict[str, Any], takers: list[str], typed: Collection[str]) -> dict[str, Any]:
    """Returns those of the arguments that one of the parts takes."""
    taken = {name: value for name, value in arguments.items() if any(parts.accepts(part, name) for part in takers)}
    for name in arguments.keys() - taken.keys():
        offers = [f"{part} takes {', '.join(parts.argument_names(part)) or 'none'}" for part in takers]
        reason = " and ".join(offers) or f"{RECURRENT} takes none"
        _lapse(f"{key}.{name}", arguments[name], reason, is_typed=key in typed or f"{key}.{name}" in typed)
    return taken


def _lapse(key: str, value: object, reason: str, is_typed: bool) -> None:
    setting = f"{key}={str(value).lower() if isinstance(value, bool) else value}"
    if is_typed:
        raise UserError(f"{setting} cannot be honoured, since {reason}; drop it")
    if is_first_process():
        print(f"The preset's {setting} lapses, since {reason}.", file=sys.stderr)
