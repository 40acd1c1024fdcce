"""Shows TensorBoard the event files, amended by what each run's folder says now.

An event file cannot take anything back. So a run's name, its status and its row in HParams come from config.yaml and
results.json, and they follow a run that is resumed, is killed or diverges while the board is open.
"""

import math
import re
import threading
import time
from collections import Counter
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from tensorboard.data import provider
from tensorboard.plugins.hparams import metadata as hparams_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata

from lm.runs.figures import FIGURE_TAG_START, is_blown_up, tagged_figures
from lm.runs.finding import short_name
from lm.runs.migrations.results import FORMER_ROW
from lm.runs.monitor import MONITORED
from lm.runs.reading import Run, read_run
from lm.tracking import hparams
from lm.tracking.columns import shown_keys
from lm.tracking.curves import HEADROOM
from lm.tracking.ranking import rankings

ByRunAndTag = dict[str, dict[str, Any]]

_EVENTS = "tensorboard"  # a run's folder of them
_FRESH_SECONDS = 3.0
_ALL_POINTS = 10**9
_QUALITY = re.compile(r"perplexity|^loss/")  # finds the tags that say how good a model is


class _Entry(NamedTuple):
    events_name: str
    run: Run | None  # None for event files that are no run's


class RunsView(provider.DataProvider):
    """Each method is TensorBoard's, and takes and gives the names that are shown."""

    def __init__(self, events: provider.DataProvider, folder: Path) -> None:
        self.events = events
        self._folder = folder
        self._lock = threading.Lock()
        self._read_at = -math.inf
        self._entries: dict[str, _Entry] = {}
        self._settled: dict[Path, tuple[int, Run]] = {}  # runs that have ended, with the time of their results.json

    # The runs

    def _current(self, ctx: Any, experiment_id: str) -> dict[str, _Entry]:
        """Returns the entries by the names that are shown."""
        with self._lock:
            if time.monotonic() - self._read_at > _FRESH_SECONDS:
                names = [run.run_name for run in self.events.list_runs(ctx, experiment_id=experiment_id)]
                entries: dict[str, _Entry] = {}
                for name in names:
                    if not name.endswith(f"{_EVENTS}/{FORMER_ROW}"):
                        entry = _Entry(name, self._run_of(name))
                        shown = self._shown_name(entry)
                        entries[name if shown in entries else shown] = entry
                self._entries, self._read_at = entries, time.monotonic()
            return self._entries

    def _run_of(self, events_name: str) -> Run | None:
        events = self._folder / events_name
        try:
            changed_at = (events.parent / "results.json").stat().st_mtime_ns
        except OSError:
            return None
        if events.name != _EVENTS:
            return None
        if self._settled.get(events, (None,))[0] == changed_at:
            return self._settled[events][1]
        run = read_run(events.parent)
        if run.status != "running":
            self._settled[events] = (changed_at, run)
        return run

    def _shown_name(self, entry: _Entry) -> str:
        if entry.run is None:
            return entry.events_name
        *sweeps, own = PurePosixPath(entry.events_name).parent.parts or [entry.run.path.name]
        name = "/".join([*map(short_name, sweeps), own])
        return f"({entry.run.status}) {name}" if entry.run.has_failed else name

    def _ask(self, method: str, ctx: Any, run_tag_filter: Any = None, **arguments: Any) -> ByRunAndTag:
        """Calls a method of the event files' provider, and translates the runs' names both ways."""
        wanted = self._wanted(ctx, arguments["experiment_id"], run_tag_filter)
        if not wanted:
            return {}
        tags = run_tag_filter and run_tag_filter.tags
        own_filter = provider.RunTagFilter([entry.events_name for entry in wanted.values()], tags)
        answer = getattr(self.events, method)(ctx, run_tag_filter=own_filter, **arguments)
        return {name: dict(answer[each.events_name]) for name, each in wanted.items() if each.events_name in answer}

    def _wanted(self, ctx: Any, experiment_id: str, run_tag_filter: Any) -> dict[str, _Entry]:
        names = run_tag_filter and run_tag_filter.runs
        return {
            name: each for name, each in self._current(ctx, experiment_id).items() if names is None or name in names
        }

    def _wanted_runs(self, ctx: Any, experiment_id: str, run_tag_filter: Any) -> dict[str, Run]:
        entries = self._wanted(ctx, experiment_id, run_tag_filter)
        return {name: entry.run for name, entry in entries.items() if entry.run is not None and entry.run.results}

    def list_runs(self, ctx: Any = None, *, experiment_id: str) -> list[provider.Run]:
        started = {run.run_name: run.start_time for run in self.events.list_runs(ctx, experiment_id=experiment_id)}
        entries = self._current(ctx, experiment_id)
        return [provider.Run(name, name, started.get(entry.events_name)) for name, entry in entries.items()]

    # Scalars

    def _with_results(
        self, method: str, ctx: Any, run_tag_filter: Any, as_answer: Any, **arguments: Any
    ) -> ByRunAndTag:
        """Asks for scalars, and puts the figures of results.json in the place of those that were logged."""
        answer = self._ask(method, ctx, run_tag_filter, **arguments)
        if arguments["plugin_name"] != scalar_metadata.PLUGIN_NAME:
            return answer
        tags = run_tag_filter and run_tag_filter.tags
        for name, run in self._wanted_runs(ctx, arguments["experiment_id"], run_tag_filter).items():
            own = {tag: value for tag, value in answer.pop(name, {}).items() if not tag.startswith(FIGURE_TAG_START)}
            for tag, value in tagged_figures(run.results).items():
                if tags is None or tag in tags:
                    own[tag] = as_answer(provider.ScalarDatum(run.results.get("steps", 0), time.time(), value))
            if own:
                answer[name] = own
        return answer

    def list_scalars(self, ctx: Any = None, *, run_tag_filter: Any = None, **arguments: Any) -> ByRunAndTag:
        def series(point: provider.ScalarDatum) -> provider.ScalarTimeSeries:
            return provider.ScalarTimeSeries(max_step=point.step, **_plain_series(b""))

        answer = self._with_results("list_scalars", ctx, run_tag_filter, series, **arguments)
        reading = arguments | {"downsample": _ALL_POINTS}
        for (name, tag), points in self._cut_series(ctx, answer, reading).items():
            if not points:  # TensorBoard's script fails on a series that is listed and empty.
                del answer[name][tag]
        return answer

    def read_last_scalars(self, ctx: Any = None, *, run_tag_filter: Any = None, **arguments: Any) -> ByRunAndTag:
        return self._with_results("read_last_scalars", ctx, run_tag_filter, lambda point: point, **arguments)

    def read_scalars(self, ctx: Any = None, *, run_tag_filter: Any = None, **arguments: Any) -> ByRunAndTag:
        answer = self._with_results("read_scalars", ctx, run_tag_filter, lambda point: [point], **arguments)
        for (name, tag), points in self._cut_series(ctx, answer, arguments).items():
            answer[name][tag] = points
            if not points:
                del answer[name][tag]
        return answer

    def _cut_series(
        self, ctx: Any, answer: ByRunAndTag, arguments: dict[str, Any]
    ) -> dict[tuple[str, str], list[provider.ScalarDatum]]:
        """Returns the perplexity and loss series of the failed runs in `answer`, without their very high points.

        Those points would flatten the other runs' curves. Gradient norms and the learning rate are not cut, since they
        help to explain the failure.
        """
        runs = self._wanted_runs(ctx, arguments["experiment_id"], None)
        failed = {name for name, run in runs.items() if run.has_failed}
        series = [(name, tag) for name in failed & answer.keys() for tag in answer[name] if _QUALITY.search(tag)]
        if not series:
            return {}
        points = self._ask("read_scalars", ctx, provider.RunTagFilter(runs, {tag for _, tag in series}), **arguments)
        cut = {}
        for name, tag in series:
            sound = [point.value for other in points.keys() - failed for point in points[other].get(tag, [])]
            highest = HEADROOM * max(sound, default=math.inf)
            words = runs[name].results.get("vocab_size") if "perplexity" in tag else None
            own = points.get(name, {}).get(tag, [])
            cut[name, tag] = [point for point in own if point.value <= highest and not is_blown_up(point.value, words)]
        return cut

    # HParams

    def list_plugins(self, ctx: Any = None, *, experiment_id: str) -> list[str]:
        plugins = list(self.events.list_plugins(ctx, experiment_id=experiment_id))
        return [*plugins, hparams_metadata.PLUGIN_NAME] if self._wanted_runs(ctx, experiment_id, None) else plugins

    def list_tensors(self, ctx: Any = None, *, run_tag_filter: Any = None, **arguments: Any) -> ByRunAndTag:
        """Gives each run a row with the settings that tell it from the others, except those that presets imply."""
        answer = self._ask("list_tensors", ctx, run_tag_filter, **arguments)
        if arguments["plugin_name"] != hparams_metadata.PLUGIN_NAME:
            return answer
        runs = list(self._wanted_runs(ctx, arguments["experiment_id"], None).values())
        keys = shown_keys(runs)
        with_text = {key for key in keys for run in runs if isinstance(run.settings.get(key), str | list)}
        of_each_text = rankings(runs)
        text_of = {run.path: number for number, ranking in enumerate(of_each_text, start=1) for run in ranking.runs}
        ranked_by = {ranking.figure for ranking in of_each_text}
        figure = next(name for name in (MONITORED, "valid_bits_per_byte", "valid_ppl") if name in ranked_by)
        uses = Counter(override for run in runs for override in hparams.given_overrides(run.results))
        tags = run_tag_filter and run_tag_filter.tags
        for name, run in self._wanted_runs(ctx, arguments["experiment_id"], run_tag_filter).items():
            rarest_first = sorted(hparams.given_overrides(run.results), key=uses.__getitem__)
            columns = {key: run.settings.get(key) for key in keys}
            columns |= {key: hparams.as_text(columns[key]) for key in with_text}
            if len(of_each_text) > 1:
                columns["_text"] = text_of.get(run.path)
            row = hparams.row(columns, run.results, run.status, rarest_first, [figure])
            contents = {value.tag: value.metadata.plugin_data.content for part in row for value in part.value}
            answer[name] = {
                tag: provider.TensorTimeSeries(max_step=0, **_plain_series(content))
                for tag, content in contents.items()
                if tags is None or tag in tags
            }
        return answer

    # The rest passes through.

    def read_tensors(self, ctx: Any = None, **arguments: Any) -> ByRunAndTag:
        return self._ask("read_tensors", ctx, **arguments)

    def list_blob_sequences(self, ctx: Any = None, **arguments: Any) -> ByRunAndTag:
        return self._ask("list_blob_sequences", ctx, **arguments)

    def read_blob_sequences(self, ctx: Any = None, **arguments: Any) -> ByRunAndTag:
        return self._ask("read_blob_sequences", ctx, **arguments)

    def read_blob(self, ctx: Any = None, **arguments: Any) -> Any:
        return self.events.read_blob(ctx, **arguments)

    def experiment_metadata(self, ctx: Any = None, **arguments: Any) -> Any:
        return self.events.experiment_metadata(ctx, **arguments)


def _plain_series(content: bytes) -> dict[str, Any]:
    return {"max_wall_time": 0.0, "plugin_content": content, "description": "", "display_name": ""}
