"""Draws `compare --plot`: a panel for each text, with its legend below it."""

import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lm.runs.reading import Run
from lm.system.errors import UserError
from lm.system.outputs import Output
from lm.text.printing import printable
from lm.tracking.curves import X_LABELS, Chart, Line, chart_of
from lm.tracking.plotting import plotting
from lm.tracking.ranking import rankings

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.transforms import Transform

_MOST_PANELS = 20
_MOST_LINES = 10  # with a colour of their own, and again as many failed runs, are named
_MOST_TICKS = 6
_LABEL_WIDTH = 90  # characters
_LABEL_ROWS = 3
# In inches.
_WIDTH = 7.5
_CHART_HEIGHT = 4.3
_ROW_HEIGHT = 0.19
_LABELS_HEIGHT = 0.5


def plot(runs: Sequence[Run], output: Output, x: str) -> None:
    of_each_text = rankings(runs)
    panels = {}
    for number, ranking in enumerate(of_each_text, start=1):
        chart = chart_of(ranking, x)
        if chart.lines:
            panels[f"Text {number} of {len(of_each_text)}" if len(of_each_text) > 1 else ""] = chart
    if not any(len(line.band.x) for chart in panels.values() for line in chart.lines):
        raise UserError("none of these runs has validated yet, so there is nothing to plot; drop --plot")
    if len(panels) > _MOST_PANELS:
        raise UserError(f"these runs validated on {len(panels)} texts, too many for one plot; name fewer runs")
    rows = max(_legend_rows(chart) for chart in panels.values())
    with plotting(output, (_WIDTH, _CHART_HEIGHT + rows * _ROW_HEIGHT), len(panels)) as all_axes:
        for axes, (title, chart) in zip(all_axes, panels.items(), strict=True):
            _draw(axes, chart)
            axes.set(title=title, xlabel=chart.x_label, ylabel=chart.y_label, ylim=chart.y_range())
            axes.ticklabel_format(axis="y", style="plain", useOffset=False)
            if chart.is_logarithmic:
                axes.set_xscale("log")
                axes.minorticks_off()
                if len(places := {place for line in chart.lines for place in line.band.x}) <= _MOST_TICKS:
                    axes.set_xticks(sorted(places))
            else:
                axes.set_xlim(0 if x in X_LABELS else None, None)
                axes.locator_params(axis="x", nbins=_MOST_TICKS)
            axes.xaxis.set_major_formatter(lambda value, _: f"{value:,.10g}")
            axes.grid(alpha=0.3)


def _named(chart: Chart) -> list[Line]:
    sound = [line for line in chart.lines if not line.has_failed]
    return sound[:_MOST_LINES] + [line for line in chart.lines if line.has_failed][:_MOST_LINES]


def _wrapped(label: str) -> list[str]:
    """Breaks a label into a few rows. A long one loses its middle, since its end has the run's status."""
    rows = textwrap.wrap(printable(label), _LABEL_WIDTH) or [""]
    return rows if len(rows) <= _LABEL_ROWS else [*rows[: _LABEL_ROWS - 1], f"... {rows[-1]}"]


def _legend_rows(chart: Chart) -> int:
    return 2 + sum(len(_wrapped(line.label)) for line in _named(chart))


def _draw(axes: "Axes", chart: Chart) -> None:
    named = _named(chart)
    handles = []
    for _, band, has_failed in named:
        style = {"color": "black", "linestyle": ":", "marker": "x"} if has_failed else {"marker": "."}
        (drawn,) = axes.plot(band.x, band.mean, **style)  # type: ignore[arg-type]
        axes.fill_between(band.x, band.lowest, band.highest, color=drawn.get_color(), alpha=0.2, linewidth=0)
        handles.append(drawn)
    labels = ["\n".join(_wrapped(line.label)) for line in named]
    others = [line for line in chart.lines if not any(line is each for each in named)]
    if others:
        handles.append([axes.plot(line.band.x, line.band.mean, color="lightgray", zorder=1)[0] for line in others][-1])
        labels.append(f"{len(others)} others")
    has_band = any((line.band.lowest < line.band.highest).any() for line in chart.lines)
    title = "mean, and range over seeds" if has_band else None
    axes.legend(
        handles,
        labels,
        title=title,
        loc="upper left",
        bbox_to_anchor=(0, 0),
        bbox_transform=axes.transAxes + _below_the_labels(axes),
        borderaxespad=0,
        frameon=False,
        fontsize="small",
        title_fontsize="small",
        alignment="left",
    )


def _below_the_labels(axes: "Axes") -> "Transform":
    from matplotlib.transforms import ScaledTranslation

    return ScaledTranslation(0, -_LABELS_HEIGHT, axes.figure.dpi_scale_trans)
