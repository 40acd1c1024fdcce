"""Logs a run to TensorBoard, for `logger=tensorboard`."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pytorch_lightning.loggers import TensorBoardLogger
from tensorboard.backend.event_processing.event_accumulator import SCALARS, EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from lm.runs.settings import Settings
from lm.system.fields import Positive
from lm.system.validation import convert
from lm.tracking import hparams

_DEFAULTS: dict[str, Any] = {
    "name": "",
    "version": "tensorboard",
    "default_hp_metric": False,
    "flush_secs": 5,
    "max_queue": 1000,
}
_EVENT_FILES = "events.out.tfevents.*"
# Time Series opens on the first group of tags. There capitals sort first, and "Run/" before the results' "Run-".
_OVERVIEW = {
    "perplexity/valid": "Run/1_valid_perplexity",
    "perplexity/train": "Run/2_train_perplexity",
    "throughput/words_per_sec": "Run/3_words_per_sec",
}
# TensorBoard's only axis of progress is a whole number, so these groups have tokens or epochs in place of the step.
_AXES = {"by_tokens": ("progress/tokens", 1), "by_epochs_x1000": ("progress/epoch", 1000)}
_ON_OTHER_AXES = ("perplexity/valid", "perplexity/train")


class RunTensorBoardLogger(TensorBoardLogger):
    def __init__(self, save_dir: str, resumed_step: int = 0, **arguments: Any) -> None:
        arguments = _DEFAULTS | arguments
        convert(Positive, arguments["flush_secs"], "logger.tensorboard.flush_secs")  # only a thread would read it
        # Purging drops what a killed process logged after its last checkpoint. It counts only if the first writer
        # asked for it too.
        super().__init__(save_dir, purge_step=resumed_step + 1, **arguments)
        self._position: dict[str, float] = {}
        self._train_ppl_is_estimate = False
        earlier = self._earlier_scalars() if resumed_step else None
        earlier_files = set(Path(self.log_dir).glob(_EVENT_FILES))
        self.experiment.flush()  # opens the file, so that a wrong argument shows before the run starts
        _put_in_order(earlier_files, Path(self.log_dir))
        if earlier is not None:
            self._restore_other_axes(earlier, resumed_step)

    def write(self, add: Callable[[SummaryWriter], object]) -> None:
        """Calls `add` with the writer. A writer that has failed would keep failing, so the next try gets a new file."""
        writer = self.experiment
        try:
            add(writer)
        except Exception:
            writer.file_writer = writer.all_writers = None
            raise

    def save(self) -> None:
        self.write(SummaryWriter.flush)
        super().save()

    def finalize(self, status: str) -> None:
        self.write(SummaryWriter.close)
        super().finalize(status)

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        self.write(lambda writer: self._add_scalars(metrics, step))

    def _add_scalars(self, metrics: Mapping[str, float], step: int | None) -> None:
        super().log_metrics(metrics, step)
        self._position |= {tag: metrics[tag] for tag, _ in _AXES.values() if tag in metrics}
        for tag in _OVERVIEW.keys() & metrics.keys():
            note = self._note_on(tag)
            self.experiment.add_scalar(_OVERVIEW[tag] + note, metrics[tag], step)
            if tag not in _ON_OTHER_AXES or not self._position:
                continue
            for group, (axis, scale) in _AXES.items():
                self.experiment.add_scalar(f"{group}/{tag}{note}", metrics[tag], round(scale * self._position[axis]))

    def _note_on(self, tag: str) -> str:
        return "_sampled_estimate" if tag == "perplexity/train" and self._train_ppl_is_estimate else ""

    def log_results(self, settings: Settings, results: Mapping[str, Any]) -> None:
        self._train_ppl_is_estimate = bool(results.get("train_ppl_is_estimate"))
        hparams.write_row(Path(self.log_dir), results)

    def _earlier_scalars(self) -> EventAccumulator | None:
        if not Path(self.log_dir).is_dir():
            return None
        return EventAccumulator(self.log_dir, {SCALARS: 0}).Reload()

    def _restore_other_axes(self, earlier: EventAccumulator, resumed_step: int) -> None:
        """Writes again the points on the token and epoch axes that purging dropped from before the checkpoint.

        Purging mistakes their tokens and epochs for steps beyond the checkpoint.
        """
        tags = earlier.Tags()[SCALARS]
        positions = earlier.Scalars("progress/tokens") if "progress/tokens" in tags else []
        lost_from = min((point.wall_time for point in positions if point.step > resumed_step), default=math.inf)
        for tag in tags:
            if tag.partition("/")[0] not in _AXES:
                continue
            for point in earlier.Scalars(tag):
                if point.step > resumed_step and point.wall_time < lost_from:
                    self.experiment.add_scalar(tag, point.value, point.step, point.wall_time)


def _put_in_order(earlier: set[Path], folder: Path) -> None:
    """Renames any `earlier` event file whose name sorts after the new one's, since TensorBoard reads by name.

    Files from the same second differ only in a process id and a counter. These sort as text, so 9 comes after 10.
    """
    for new in set(folder.glob(_EVENT_FILES)) - earlier:
        second = new.name.split(".")[3]
        for path in earlier:
            if f".{second}." in path.name and path.name > new.name:
                path.rename(path.with_name(path.name.replace(f".{second}.", f".{second}.-", 1)))
