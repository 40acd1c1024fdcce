"""Plain-text tables and plots for the commands that compare things."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm.system import atomic


def format_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    cells = [["".join(c if c.isprintable() else " " for c in str(cell)) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


@contextmanager
def plotting(path: Path, size: tuple[float, float]) -> Iterator[Any]:
    """Axes whose figure is saved to `path` afterwards. Labels are plain text, never TeX."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(size, layout="constrained")
        yield figure.subplots()
        with atomic.replacing(path) as file:
            figure.savefig(file, format=path.suffix[1:].lower(), dpi=110)
