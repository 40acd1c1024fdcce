"""Decides which runs can be ranked against each other, and by which measure."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from lm.runs.figures import further_figures
from lm.runs.finding import run_folders
from lm.runs.monitor import MONITORED, tag_of
from lm.runs.reading import Run, read_run
from lm.system.errors import UserError


class Ranking(NamedTuple):
    """Holds the runs that were validated alike, with finished runs before the others and the best first."""

    runs: list[Run]
    # This is the metric that ranks the runs: MONITORED if they set `monitor`. Otherwise it is valid_ppl if they share
    # the same tokens, and valid_bits_per_byte if they do not.
    figure: str

    @property
    def pooled(self) -> list[str]:
        """The metrics that are averaged over seeds, starting with the one that ranks the runs."""
        further = [name for run in self.runs for name in further_figures(run.results)]
        if self.figure != MONITORED:
            return list(dict.fromkeys([self.figure, self.figure.replace("valid", "test"), *further]))
        others = [name for name in ("valid_ppl", "test_ppl", *further) if tag_of(name) != self.runs[0].monitor.tag]
        return list(dict.fromkeys([MONITORED, *others]))

    def heading(self, figure: str) -> str:
        return self.runs[0].monitor.tag if figure == MONITORED else figure


def rankings(runs: Sequence[Run]) -> list[Ranking]:
    """Returns a ranking for each way in which the runs were validated, starting with the one that has the most runs.

    A run that has not recorded how it was validated has no metric to rank, and goes into the first ranking.
    """
    by_text = defaultdict(list)
    for run in sorted(runs, key=lambda run: run.path):
        by_text[run.measured(MONITORED) or run.measured("valid_bits_per_byte") or run.measured("valid_ppl")].append(run)
    unmeasured = by_text.pop(None, [])

    comparable: defaultdict[tuple[str, str | None], list[Run]] = defaultdict(list)
    for text, alike in by_text.items():
        tokens = {run.measured("valid_ppl") for run in alike}
        if alike[0].measured(MONITORED):
            comparable[MONITORED, text] += alike
        else:
            comparable[("valid_ppl", tokens.pop()) if len(tokens) == 1 else ("valid_bits_per_byte", text)] += alike
    found = [Ranking(alike, figure) for (figure, _), alike in comparable.items()] or [Ranking([], "valid_ppl")]
    found.sort(key=lambda ranking: -len(ranking.runs))
    found[0].runs.extend(unmeasured)
    for ranked, figure in found:
        ranked.sort(key=functools.partial(_place, figure))
    return found


def _place(figure: str, run: Run) -> tuple[bool, float, bool]:
    return run.status != "finished", run.monitor.cost(run.figure(figure)), not run.measured(figure)


def find_runs(folders: Iterable[Path], baseline: Path | None = None) -> list[Run]:
    """Reads the runs under some folders, and the baseline, in the order of their `rankings`.

    A study that has final runs is represented by them, so its trials are left out unless they are named.
    """
    runs: dict[Path, Run] = {}
    for folder in folders:
        found = list(map(read_run, run_folders(folder)))
        if not found:
            raise UserError(f"there are no runs under {folder}; give a run folder, or a folder of them such as outputs")
        decided = {run.path.parent for run in found if not run.is_tuning and run.status != "unreadable"}
        runs |= {run.path.resolve(): run for run in found if not (run.is_tuning and run.path.parent in decided)}
    if baseline is not None:
        if not (baseline / "results.json").is_file() or read_run(baseline).status != "finished":
            raise UserError(f"--baseline {baseline} is not a finished run; give the folder of one")
        runs.setdefault(baseline.resolve(), read_run(baseline)).is_baseline = True
    return [run for ranking in rankings(list(runs.values())) for run in ranking.runs]
