"""Writes a run's row in TensorBoard's HParams: its settings, its status, and the figures of results.json.

TensorBoard keeps the first settings that it reads for a folder. The row therefore has an event file of its own, which
is replaced. While the run lasts that file is in a subfolder, whose row a running TensorBoard drops when the subfolder
is deleted.
"""

import math
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.hparams import api_pb2, metadata, plugin_data_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from lm.runs.results import tagged_figures
from lm.runs.settings import Settings, learning_settings
from lm.system import atomic

_SUFFIX = "~results"  # sorts after the files that were opened in the same second
_STATUS_COLUMN = "_status"  # sorts first, and so is in view
# TensorBoard has no status for an interrupted run.
_STATUSES = {"finished": api_pb2.STATUS_SUCCESS, "failed": api_pb2.STATUS_FAILURE}
# A column cannot be sorted if it has both text and numbers. These keys can be text, so they are always written as text.
_TEXT_KEYS = (
    "init_from",
    "module",
    "model.parameters",
    "data.path",
    "data.column",
    "data.tokenizer_model",
    "trainer.precision",
    "trainer.devices",
    "trainer.max_time",
    "trainer.val_check_interval",
    "trainer.profiler",
)


def write_row(folder: Path, settings: Settings, results: Mapping[str, Any]) -> None:
    """Writes the run's row and deletes any earlier one. `folder` is where the run's other event files are."""
    status = results["status"]
    while_running = folder / "running"
    summaries = [session_start(learning_settings(settings) | {_STATUS_COLUMN: status})]
    if status != "running":
        end = plugin_data_pb2.SessionEndInfo(status=_STATUSES.get(status, api_pb2.STATUS_UNKNOWN))
        summaries.append(_summary(metadata.SESSION_END_INFO_TAG, session_end_info=end))
    for tag, value in tagged_figures(results).items():
        summaries.append(Summary(value=[Summary.Value(tag=tag, simple_value=value)]))

    stale = [*folder.glob(f"*{_SUFFIX}*"), *while_running.glob(f"*{_SUFFIX}*")]
    _write_events(while_running if status == "running" else folder, summaries, results["steps"])
    for path in stale:
        path.unlink()
    if status != "running":
        shutil.rmtree(while_running, ignore_errors=True)


def session_start(columns: Mapping[str, Any]) -> Summary:
    start = plugin_data_pb2.SessionStartInfo()
    for key, value in columns.items():
        cell = start.hparams[key]
        if key in _TEXT_KEYS or not isinstance(value, int | float | None):
            cell.string_value = "null" if value is None else str(value)
        elif isinstance(value, bool):
            cell.bool_value = value
        elif value is None:
            cell.number_value = -math.inf  # it shows as empty, and still counts as differing from a number
        else:
            cell.number_value = value
    return _summary(metadata.SESSION_START_INFO_TAG, session_start_info=start)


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
