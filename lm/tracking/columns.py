"""Chooses the settings that a table of runs shows."""

from collections import defaultdict
from collections.abc import Sequence

from lm.runs.experiment import CODE, FIRST_WEIGHTS, MONITORED_TEXT, TEXT
from lm.runs.reading import Run


def count_distinct(runs: Sequence[Run], *keys: str) -> int:
    """Counts the different values that the runs have for these keys together."""
    return len({repr([run.settings.get(key) for key in keys]) for run in runs})


def differing_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the keys that differ between the runs, except those whose difference is redundant or has no effect."""
    runs = [run for run in runs if run.settings]
    keys = list(dict.fromkeys(key for run in runs for key in run.settings))
    return [key for key in keys if count_distinct(runs, key) > 1 and _is_news(key, runs, keys)]


def _is_news(key: str, runs: Sequence[Run], keys: list[str]) -> bool:
    if key.startswith("data.") and key != "data.context" and not _is_anyones_own(key, runs):
        # A data option that the user did not give matters only if the tokens differ.
        return count_distinct(runs, TEXT) > 1
    # A code hash is shown if it differs among the runs that use this code, or if some of them lack it.
    if key.startswith(CODE):
        path = key.removeprefix(CODE)
        return count_distinct([run for run in runs if path in repr(list(run.settings.values()))], key) > 1
    names = _keys_that_name(key, keys)
    if names is None:
        return True
    with_hash = [run for run in runs if key in run.settings]
    return count_distinct(with_hash, key, *names) > count_distinct(with_hash, *names)


def _keys_that_name(key: str, keys: list[str]) -> list[str] | None:
    """Returns the keys that name what a hash covers, or None if `key` is not such a hash.

    A hash is worth a column only if it differs where those keys agree, which means that the content was edited.
    """
    of_text = [name for name in keys if name.startswith("data.") or name == "init_from"]
    return {
        TEXT: of_text,
        MONITORED_TEXT: ["monitor", *of_text],
        FIRST_WEIGHTS: ["init_from"],
        "model.cell_equations": ["model.cell"],
    }.get(key)


def _is_anyones_own(key: str, runs: Sequence[Run]) -> bool:
    return any(key in run.results["own_keys"] for run in runs)


def shown_keys(runs: Sequence[Run]) -> list[str]:
    """Returns the `differing_keys`, except those that follow from each run's preset."""
    runs = [run for run in runs if run.settings]
    by_preset = defaultdict(list)
    for run in runs:
        by_preset[repr(run.settings.get("model.name"))].append(run)

    def follows_from_preset(key: str) -> bool:
        if not key.startswith("model.") or key == "model.name" or _is_anyones_own(key, runs):
            return False
        return all(count_distinct(alike, key) == 1 for alike in by_preset.values())  # A preset may have been edited.

    return [key for key in differing_keys(runs) if not follows_from_preset(key)]
