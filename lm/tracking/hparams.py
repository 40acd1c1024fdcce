"""Writes a run's row in TensorBoard's HParams: its settings, its status, and the figures of results.json.

TensorBoard keeps the first settings that it reads for a folder. The row therefore has an event file of its own, which
is written when the run ends or stops, and deleted when it goes on. `python -m lm board` needs no such file.
"""

import itertools
import math
import shutil
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from lm.runs import key_table
from lm.runs.figures import shown_status, tagged_figures
from lm.runs.migrations.results import FORMER_ROW
from lm.runs.monitor import MONITORED, Monitor
from lm.system import atomic
from lm.system.fields import Role

_SUFFIX = "~results"  # sorts after the files that were opened in the same second
# TensorBoard has no status for an interrupted or a pruned run.
_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE, "diverged": api_pb2.STATUS_FAILURE}


def write_row(folder: Path, results: Mapping[str, Any]) -> None:
    """Writes the run's row and deletes any earlier one. `folder` is where the run's other event files are."""
    stale = list(folder.glob(f"*{_SUFFIX}*"))
    if results["status"] != "running":
        # Bits per byte comes first, since it can rank runs that have different vocabularies.
        figures = ["valid_bits_per_byte", "valid_ppl"] if Monitor.of(results["settings"]).is_default else [MONITORED]
        summaries = row(results["settings"], results, shown_status(results), given_overrides(results), figures)
        for tag, value in tagged_figures(results).items():
            summaries.append(Summary(value=[Summary.Value(tag=tag, simple_value=value)]))
        _write_events(folder, summaries, results["steps"])
    for path in stale:
        path.unlink()
    shutil.rmtree(folder / FORMER_ROW, ignore_errors=True)


def row(
    columns: Mapping[str, Any], results: Mapping[str, Any], status: str, given: Sequence[str], figures: Sequence[str]
) -> list[Summary]:
    """Returns the summaries of a row. Columns are sorted by name, so those that must be in view start with `_`."""
    leading: dict[str, Any] = {"_status": status, "_typed": " ".join(given)}
    leading |= {f"_{name}": None if status == "diverged" else results.get(name) for name in figures}
    summaries = [session_start({**columns, **leading})]
    if status != "running":
        end = plugin_data_pb2.SessionEndInfo(status=_STATUSES.get(status, api_pb2.STATUS_UNKNOWN))
        summaries.append(_summary(metadata.SESSION_END_INFO_TAG, session_end_info=end))
    return summaries


def given_overrides(results: Mapping[str, Any]) -> list[str]:
    """Returns the overrides that tell runs apart, without their section names.

    They are in reverse order, since people tend to vary the last override most.
    """
    given = {}
    for override in itertools.chain.from_iterable(results.get("commands", [])):
        key, _, value = override.lstrip("+").partition("=")
        if key_table.role_of(key) != Role.SHOWN:
            given[key] = f"{key.rpartition('.')[2]}={value.lower() if value in ('True', 'False') else value}"
    return list(reversed(given.values()))


def session_start(columns: Mapping[str, Any]) -> Summary:
    """Returns the summary with a row's cells.

    A column cannot be sorted if it has both text and numbers, so a key that can be text is always written as text.
    """
    start = plugin_data_pb2.SessionStartInfo()
    for key, value in columns.items():
        cell = start.hparams[key]
        if key in key_table.keys_that_are("text") or not isinstance(value, int | float | None):
            cell.string_value = as_text(value)
        elif isinstance(value, bool):
            cell.bool_value = value
        elif value is None:
            cell.number_value = -math.inf  # it shows as empty, and still counts as differing from a number
        else:
            cell.number_value = value
    return _summary(metadata.SESSION_START_INFO_TAG, session_start_info=start)


def as_text(value: object) -> str:
    return "null" if value is None else str(value)


def _summary(tag: str, **content: Any) -> Summary:
    data = plugin_data_pb2.HParamsPluginData(**content)
    value = Summary.Value(tag=tag, metadata=metadata.create_summary_metadata(data), tensor=metadata.NULL_TENSOR)
    return Summary(value=[value])


def _write_events(folder: Path, summaries: list[Summary], step: int) -> None:
    """Writes the summaries to an event file with a new name, since a running TensorBoard does not read a file twice."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    events = [Event(wall_time=seconds, file_version="brain.Event:2")]
    events += [Event(wall_time=seconds, step=step, summary=summary) for summary in summaries]
    unseen = folder / ".row"  # a temporary name with "tfevents" in it would be read half written
    with atomic.replacing(unseen) as file:
        records = RecordWriter(file)
        for event in events:
            records.write(event.SerializeToString())
    unseen.replace(folder / f"events.out.tfevents.{seconds}.{_SUFFIX}.{nanoseconds:09}")
