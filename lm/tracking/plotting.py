"""Creates the figure that `compare` and the benchmarks draw in, and saves it to a file."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from lm.system.outputs import MARKUP, PERCENT_COMMENT, PNG, Kind, Output

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_SEALS = {".png": PNG, ".svg": MARKUP, ".pdf": PERCENT_COMMENT}


def plot_output(path: Path, command: str, force: bool) -> Output:
    return Output(path, Kind(f"a plot by wordlm {command}", _SEALS[path.suffix.lower()]), force)


@contextmanager
def plotting(output: Output, size: tuple[float, float], panels: int = 1) -> Iterator[list["Axes"]]:
    """Yields `panels` axes of that size, one below another, then saves the figure. Labels are plain text, never TeX."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        width, height = size
        figure = Figure((width, height * panels), layout="constrained")
        yield list(figure.subplots(panels, squeeze=False).flat)
        drawn = io.BytesIO()
        figure.savefig(drawn, format=output.path.suffix[1:].lower(), dpi=110)
        output.write(drawn.getvalue())
