"""Turns overrides into a search space, and gives a study its default ranges."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep, Transformer
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from lm.runs.experiment import PLACES_OF_DROPOUT
from lm.runs.monitor import MONITORED, Monitor
from lm.runs.settings import key_of
from lm.settings import arguments
from lm.system.errors import UserError

Ranges = dict[str, BaseDistribution]  # by the override's key, with any + that it needs

_SCALED_KEYS = ("model.lr", "model.weight_decay")
_FACTOR = 4  # A study's default ranges extend by this factor below and above the recipe's value.
# These ranges apply when the optimizer is not the preset's own, since the preset's values are then no guide.
_RANGES_FOR_SGD = {"model.lr": (0.1, 30.0), "model.weight_decay": (1e-7, 1e-3)}
_RANGES_FOR_ADAPTIVE = {"model.lr": (3e-4, 3e-2), "model.weight_decay": (1e-6, 0.5)}
PRESETS_OPTIMIZER = "preset's optimizer"
RECIPE_KEYS = (*_SCALED_KEYS, "model.optimizer", "model.dropout", *PLACES_OF_DROPOUT)

_KEYS_OF_THE_JUDGE = ("monitor", "monitor_mode")
_KEYS_OF_THE_TEXT = (
    *("data", "data.name", "data.path", "data.column", "data.keyed", "data.lowercase", "data.context"),
    *("data.answer_mark", "data.length", "data.longer_length", "data.symbols", "data.seed"),
    "trainer.limit_val_batches",
)


class Space(NamedTuple):
    ranges: Ranges
    fixed: list[str]  # the overrides that every trial has

    @classmethod
    def of(cls, overrides: Iterable[str]) -> "Space":
        """Sorts overrides into ranges and fixed values. A later one replaces an earlier one of the same key."""
        space = cls({}, [])
        for override in {key_of(override): override for override in overrides}.values():
            parsed = arguments.parse(override)
            if parsed.is_sweep_override():
                space.ranges[parsed.get_key_element()] = _distribution(parsed)
            else:
                space.fixed.append(override)
        return space

    def figure(self, monitor: Monitor) -> str:
        """Returns the name of the figure that ranks the trials, and refuses trials that no figure can rank.

        If the vocabulary can change, that is bits per byte, since perplexity would favour the smallest vocabulary.
        """
        keys = list(map(key_of, self.ranges))
        check_one_monitor(keys)
        for key in keys:
            if key in _KEYS_OF_THE_TEXT or key == f"data.also.{monitor.text}":
                raise UserError(f"a search cannot rank trials whose {key} differs; search on one text at a time")
        of_vocabulary = [key for key in keys if key.startswith(("data.", "init_from")) and key != "data.fraction"]
        if of_vocabulary and monitor.is_default:
            return "valid_bits_per_byte"
        if of_vocabulary and monitor.tag.startswith(("perplexity/", "loss/")):
            raise UserError(f"{monitor.tag} cannot rank trials whose {of_vocabulary[0]} differs; drop monitor=")
        return MONITORED


def check_one_monitor(varied_keys: Iterable[str]) -> None:
    for key in varied_keys:
        if key in _KEYS_OF_THE_JUDGE:
            raise UserError(f"a search ranks all its trials by one metric; give {key} one value")


def _values(override: Override) -> list[Any]:
    return list(override.sweep_iterator(transformer=Transformer.encode))


def _distribution(override: Override) -> BaseDistribution:
    sweep = override.value()
    try:
        if isinstance(sweep, IntervalSweep):
            if isinstance(sweep.start, int) and isinstance(sweep.end, int):
                return IntDistribution(sweep.start, sweep.end, log="log" in sweep.tags)
            return FloatDistribution(sweep.start, sweep.end, log="log" in sweep.tags)  # type: ignore[arg-type]
        if isinstance(sweep, RangeSweep) and not sweep.shuffle:
            ends = (sweep.start, sweep.stop)
            kind: Any = IntDistribution if all(isinstance(n, int) for n in (*ends, sweep.step)) else FloatDistribution
            steps: BaseDistribution = kind(*ends, step=sweep.step)
            return steps
        return CategoricalDistribution(_values(override))
    except ValueError as error:
        raise UserError(f"{override.input_line} is not a valid search range ({error}); correct it") from error


def contestants_in(overrides: Sequence[str]) -> tuple[list[list[str]], list[str]]:
    """Returns every combination of the list-valued overrides (one for each contestant), and the other overrides."""
    lists = []
    others = []
    for override in overrides:
        parsed = arguments.parse(override)
        if parsed.is_sweep_override() and parsed.is_discrete_sweep():
            lists.append([f"{parsed.get_key_element()}={value}" for value in parsed.sweep_string_iterator()])
        else:
            others.append(override)
    return [list(choices) for choices in itertools.product(*lists)], others


def ranges_around(recipe: Mapping[str, Any]) -> Ranges:
    """Returns ranges around a recipe's own values, so that they suit its optimizer and its scale of the loss."""
    ranges: Ranges = {}
    optimizer = recipe.get("model.optimizer")
    wide = _RANGES_FOR_SGD if str(optimizer).lower().endswith("sgd") else _RANGES_FOR_ADAPTIVE
    for key in _SCALED_KEYS:
        if recipe.get(PRESETS_OPTIMIZER) not in (None, optimizer):
            ranges[key] = FloatDistribution(*wide[key], log=True)
        elif isinstance(value := recipe.get(key), int | float) and value > 0:
            ranges[key] = FloatDistribution(value / _FACTOR, value * _FACTOR, log=True)
    is_used = any(recipe.get(key) is None for key in PLACES_OF_DROPOUT)
    if isinstance(dropout := recipe.get("model.dropout"), int | float) and is_used:
        ranges["model.dropout"] = FloatDistribution(0.0, max(0.5, (1 + 2 * dropout) / 3))
    return ranges


def holds(distribution: BaseDistribution, value: Any) -> bool:
    if isinstance(distribution, FloatDistribution | IntDistribution):
        return isinstance(value, int | float) and distribution.low <= value <= distribution.high
    return isinstance(distribution, CategoricalDistribution) and value in distribution.choices
