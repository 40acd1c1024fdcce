"""Plain-text tables and plots for the commands that compare things."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lm.system import atomic

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def _printable(cell: object) -> str:
    return "".join(character if character.isprintable() else " " for character in str(cell))


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [[_printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        padded = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(padded).rstrip())
    return "\n".join(lines)


@contextmanager
def plotting(path: Path, size: tuple[float, float]) -> Iterator["Axes"]:
    """Axes whose figure is saved to `path` afterwards. Labels are plain text, never TeX."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(size, layout="constrained")
        yield figure.subplots()
        with atomic.replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
