"""Shows a long task's progress: as a bar on a terminal, and as plain lines elsewhere."""

import contextlib
import sys
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 30
_SECONDS_BEFORE_A_BAR = 2  # A shorter task shows no bar.
_SECONDS_BEFORE_A_LINE = 5


class _Bar(tqdm):
    """A bar that never passes its total, which may be an estimate. Beyond the total, tqdm would go back to 0%."""

    def update(self, n: float = 1) -> bool | None:
        if self.total is not None:
            n = min(n, self.total - self.n)
        return super().update(n)


class _Lines(_Bar):
    """Prints a new line each time that a bar would be redrawn."""

    def display(self, msg: str | None = None, pos: int | None = None) -> Any:
        if msg is None:  # tqdm passes an empty message to erase a bar, which lines do not need.
            # The signal that stops the run may also have stopped the program that reads this output.
            with contextlib.suppress(OSError):
                print(self, file=sys.stderr, flush=True)
            self.mininterval = SECONDS_BETWEEN_LINES


def task(title: str, total: int | None, unit: str = "") -> "tqdm[Any]":
    """Returns a progress bar to `update` as the work is done. Without a total, it shows only a count in `unit`."""
    is_terminal = sys.stderr.isatty()
    if total is None:
        layout = "{desc}: {n_fmt}{unit} after {elapsed}"
    elif is_terminal:
        layout = "{desc} {percentage:3.0f}%|{bar}| {remaining} left"
    else:
        layout = "{desc} {percentage:.0f}%, {remaining} left"
    kind = _Bar if is_terminal else _Lines
    return kind(
        desc=title,
        total=total,
        unit=unit,
        unit_scale=True,
        bar_format=layout,
        delay=_SECONDS_BEFORE_A_BAR if is_terminal else _SECONDS_BEFORE_A_LINE,
        miniters=1,
        smoothing=0,
        leave=False,
    )
