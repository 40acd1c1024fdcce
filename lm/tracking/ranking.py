"""Decides which runs can be ranked against each other, and by which measure."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lm.runs.finding import Run, read_run, run_folders
from lm.system.errors import UserError


class Ranking(NamedTuple):
    """Holds the runs that validated on one text, with finished runs before the others and the best first."""

    runs: list[Run]
    measure: str  # ppl if they share a vocabulary, or else bits_per_byte


def _tokens_of(run: Run) -> tuple[str, str] | None:
    """Returns the hashes of the run's vocabulary and validation tokens, or None if it never read its text.

    Runs that agree in both have perplexities that can be compared.
    """
    if "vocabulary_hash" not in run.results:
        return None
    return run.results["vocabulary_hash"], run.results.get("token_hashes", {}).get("valid")


def _text_of(run: Run) -> str | None:
    """Returns the hash of the run's validation text, or None if it has none, as in a run from wordlm 0.1."""
    text: str | None = run.results.get("measures", {}).get("valid", {}).get("hash")
    return text


def rankings(runs: Sequence[Run]) -> list[Ranking]:
    """Returns a ranking of the runs for each validation text, starting with the text that has the most runs."""
    text_of_tokens = {_tokens_of(run): _text_of(run) for run in runs if _text_of(run)}
    by_text: defaultdict[Hashable, list[Run]] = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.path):
        text = _text_of(run) or text_of_tokens.get(_tokens_of(run))
        by_text[text or _tokens_of(run)].append(run)  # if its text is unknown, a run is grouped by its tokens
    without_text = by_text.pop(None, [])
    first, *others = sorted(by_text.values(), key=len, reverse=True) or [[]]
    return [_ranked(alike) for of_text in [first + without_text, *others] for alike in _by_spelling(of_text)]


def _by_spelling(runs: list[Run]) -> list[list[Run]]:
    """Separates older runs from newer ones if their bits per byte are not counted alike.

    wordlm 0.2 also learnt spelling from the words that it left out of the vocabulary.
    """
    newer = [run for run in runs if "spelling" in run.results]
    older = [run for run in runs if "spelling" not in run.results]
    by_bits = len({_tokens_of(run) for run in runs} - {None}) > 1
    return [newer, older] if by_bits and newer and any(map(_spelled_from_other_words, older)) else [runs]


def _spelled_from_other_words(run: Run) -> bool:
    left_words_out = run.settings.get("data.min_count") != 1 or run.settings.get("data.max_vocab")
    has_spelled = run.results.get("measures", {}).get("valid", {}).get("spelled")
    return bool(has_spelled and (left_words_out or run.settings.get("init_from")))


def _ranked(runs: list[Run]) -> Ranking:
    vocabularies = {_tokens_of(run) for run in runs} - {None}
    measure = "bits_per_byte" if len(vocabularies) > 1 else "ppl"
    ranked = sorted(runs, key=lambda run: (run.status != "finished", run.figure(f"valid_{measure}") or math.inf))
    return Ranking(ranked, measure)


def find_runs(folders: Iterable[Path]) -> list[Run]:
    """Reads the runs under some folders, in the order of their `rankings`."""
    paths: dict[Path, Path] = {}
    for folder in folders:
        found = list(run_folders(folder))
        if not found:
            raise UserError(f"there are no runs under {folder}; give a run folder, or a folder of them such as outputs")
        paths |= {path.resolve(): path for path in found}
    runs = list(map(read_run, paths.values()))
    return [run for ranking in rankings(runs) for run in ranking.runs]
