"""Makes a study's table, ready for a paper, and the chart of its tuning."""

import itertools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lm.runs.monitor import DEFAULT_TAG
from lm.runs.reading import Run, read_run
from lm.runs.settings import key_of
from lm.runs.study_record import Contestant, StudyRecord, Tuned
from lm.tracking import compare
from lm.tracking.curves import Band, Chart, Line
from lm.tracking.groups import Group
from lm.tracking.ranking import Ranking, rankings

_PARTS = {
    **{"lstm": "LSTM", "gru": "GRU", "slstm": "sLSTM", "mingru": "minGRU", "minlstm": "minLSTM"},
    **{"attention": "Transformer", "gated_deltanet": "Gated DeltaNet", "mamba2": "Mamba-2", "gla": "GLA"},
}
_KEYS_IN_A_NAME = ("model", "model.cell", "model.layer", "model.head")
_HEADINGS = {
    **{"valid_ppl": "Validation perplexity", "test_ppl": "Test perplexity", DEFAULT_TAG: "Validation perplexity"},
    **{"valid_bits_per_byte": "Validation bits per byte", "test_bits_per_byte": "Test bits per byte"},
    **{"valid_accuracy": "Validation accuracy", "test_accuracy": "Test accuracy"},
    **{"model.lr": "Learning rate", "model.dropout": "Dropout", "model.weight_decay": "Weight decay"},
}


class Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]


class _Entry(NamedTuple):
    name: str
    contestant: Contestant
    group: Group  # of its final runs


class StudyView:
    """Joins a study's record with its final runs, which are among `runs`."""

    def __init__(self, folder: Path, record: StudyRecord, runs: Sequence[Run]) -> None:
        self._record = record
        own = {run.path.name: run for run in runs if run.path.parent.resolve() == folder.resolve()}
        names = _names_of(record.contestants, folder)
        self._entries = [
            _Entry(name, contestant, Group([own[run] for run in contestant.runs if run in own]))
            for name, contestant in zip(names, record.contestants, strict=True)
        ]

    def tables(self, plus_minus: str) -> list[Table]:
        """Returns a table for each text that the contestants were validated on."""
        of_each_text = rankings([run for entry in self._entries for run in entry.group.seeds])
        return [
            self._table(ranking, compare.caption_of(ranking, number, len(of_each_text)), plus_minus)
            for number, ranking in enumerate(of_each_text, start=1)
            if ranking.runs
        ]

    def _table(self, ranking: Ranking, remarks: str, plus_minus: str) -> Table:
        valid, *others = ranking.pooled
        entries = [entry for entry in self._entries if entry.group.seeds and entry.group.seeds[0] in ranking.runs]
        entries.sort(key=lambda entry: ranking.runs[0].monitor.cost(entry.group.mean(valid)))
        groups = [entry.group for entry in entries]
        reference = compare.reference_of(groups)
        tested = [name for name in others if name.startswith("test_") and reference.mean(name) is not None]
        shown = [valid, *tested]
        keys = list(dict.fromkeys(key for entry in entries for key in entry.contestant.tuned))
        rows = []
        for name, contestant, group in entries:
            chosen = [contestant.tuned[key].value if key in contestant.tuned else group.setting(key) for key in keys]
            difference = compare.format_difference(
                group.difference_from(reference, shown[-1]), compare.digits_of(shown[-1])
            )
            means = [compare.format_mean(group, figure, plus_minus) for figure in shown]
            parameters = compare.format_number(group.mean("parameters"), digits=0)
            rows.append([name, parameters, *map(_as_text, chosen), str(len(group.seeds)), *means, difference])

        headings = [_HEADINGS.get(name, name) for name in [*keys, *map(ranking.heading, shown)]]
        header = ["Model", "Parameters", *headings[: len(keys)], "Seeds", *headings[len(keys) :], "Difference"]
        reference_name = next(entry.name for entry in entries if entry.group is reference)
        sentences = [
            f"Each model had {self._record.trials} trials, scored on validation. Its best was rerun with new seeds",
            "The figures are the mean and standard deviation over those seeds",
            f"The difference is in {headings[-1].lower()}, from {reference_name}, with its {compare.INTERVAL}",
        ]
        return Table(". ".join(filter(None, [*sentences, remarks])), header, rows)

    def notes(self) -> list[str]:
        """Returns notes on missing or failed runs, and on tuned values that lie at the edge of their search range."""
        notes = []
        for name, contestant, group in self._entries:
            statuses = Counter(trial.status for trial in contestant.trials)
            if not contestant.runs:
                outcomes = ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none has ended"
                notes.append(f"{name} has no result. Of its {self._record.trials} trials: {outcomes}.")
                continue
            if missing := len(contestant.runs) - len(group.seeds):
                outcomes = "".join(f"; {run.path.name} {run.status}" for run in group.runs if run.status != "finished")
                notes.append(f"{name} lacks {missing} of its {len(contestant.runs)} seeds{outcomes}.")
            for status in ("failed", "diverged"):
                if statuses[status]:
                    notes.append(f"{name}: {statuses[status]} of its {self._record.trials} trials {status}.")
            notes += [f"{name}: {_edge(key, tuned)}." for key, tuned in contestant.tuned.items() if tuned.is_at_edge]
        return notes

    def as_text(self, style: str) -> str:
        form = compare.STYLES[style]
        tables = self.tables(form.plus_minus)
        parts = [
            form.caption.format(form.text(table.caption)) + form.table(table.header, table.rows) for table in tables
        ]
        notes = "\n".join(form.note.format(form.text(note)) for note in self.notes())
        return "\n\n".join(filter(None, [*parts, notes]))

    def chart(self) -> Chart:
        """Returns each contestant's best figure so far, against the trials that it has spent."""
        better = min if self._record.is_minimised else max
        lines = []
        for name, contestant, _ in self._entries:
            figures = [trial.figure for trial in contestant.trials]
            found = list(itertools.dropwhile(lambda figure: figure is None, figures))
            best = np.array(
                [better(each for each in found[: end + 1] if each is not None) for end in range(len(found))]
            )
            spent = np.arange(len(figures) - len(found), len(figures)) + 1
            lines.append(Line(name, Band(spent, best, best, best), has_failed=not found))
        figure = self._record.figure
        return Chart(lines, "trials spent", f"best {_HEADINGS.get(figure, figure).lower()} so far")


def _edge(key: str, tuned: Tuned) -> str:
    place = (
        "at the edge of its range"
        if tuned.low <= tuned.value <= tuned.high
        else "the recipe's own value and lies outside its range"
    )
    return f"the best {key}, {_as_text(tuned.value)}, is {place}, {_as_text(tuned.low)} to {_as_text(tuned.high)}"


def _as_text(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else str(value)


def _names_of(contestants: Sequence[Contestant], folder: Path) -> list[str]:
    """Names each contestant after its architecture, followed by any overrides that this name does not cover."""
    kinds = [_kind_of(contestant, folder) for contestant in contestants]

    def name(kind: str, contestant: Contestant, left_out: Sequence[str]) -> str:
        words = [word.lstrip("+") for word in contestant.overrides if key_of(word) not in left_out]
        return f"{kind} ({', '.join(words)})" if words else kind

    short = [name(kind, contestant, _KEYS_IN_A_NAME) for kind, contestant in zip(kinds, contestants, strict=True)]
    return [
        own if short.count(own) == 1 else name(kind, contestant, ())
        for own, kind, contestant in zip(short, kinds, contestants, strict=True)
    ]


def _kind_of(contestant: Contestant, folder: Path) -> str:
    path = folder / Path(contestant.trials[0].folder).name if contestant.trials else None
    settings = read_run(path).settings if path is not None and path.is_dir() else {}
    if "model.layer" not in settings:
        return "Model"
    layers = settings["model.layer"] if isinstance(settings["model.layer"], list) else [settings["model.layer"]]
    parts = [str(settings.get("model.cell") if layer == "recurrent" else layer) for layer in layers]
    if settings.get("model.head") != "softmax":
        parts.append(str(settings.get("model.head")))
    names = _PARTS | ({"attention": "attention"} if len(set(layers)) > 1 else {})
    return " + ".join(dict.fromkeys(names.get(part, part.rpartition(".")[2]) for part in parts))
