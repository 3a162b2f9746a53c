"""Figures for a paper, as PDF or SVG, at the size at which they will be printed."""

import math
import textwrap
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, FuncFormatter, NullFormatter

from ppo_lightning.errors import SettingError
from ppo_lightning.reports import figures, plotted, scores
from ppo_lightning.reports.metric import Metric
from ppo_lightning.reports.runs import Run
from ppo_lightning.storage.files import write_atomically

#: Sizes are in inches.
PANEL_WIDTH, LINE_HEIGHT, LETTER_WIDTH = 1.6, 0.14, 0.056
STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.5,
    "lines.linewidth": 1,
    "legend.handlelength": 1,
    "legend.handletextpad": 0.5,
    "savefig.bbox": "standard",
    # Names are not formulas. They can be searched and edited, and publishers refuse Type 3 fonts.
    "text.usetex": False,
    "text.parse_math": False,
    "axes.formatter.use_mathtext": False,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,
}
Draw = Callable[[Sequence[Run], Metric, float], Figure]


def write_figure(draw: Draw, runs: Sequence[Run], path: Path, metric: Metric, width: float) -> None:
    with matplotlib.rc_context(STYLE):
        figure = draw(runs, metric, width)
        write_atomically(path, lambda partial: figure.savefig(partial, format=path.suffix[1:]))


def draw_curves(runs: Sequence[Run], metric: Metric, width: float) -> Figure:
    """A panel for each environment, over a legend."""
    palette = figures.colors(runs)
    envs = list(dict.fromkeys(run.env_id for run in runs if metric.last(run) is not None))
    across = max(1, min(len(envs), int(width / PANEL_WIDTH)))
    down = math.ceil(len(envs) / across)
    labels = [_wrapped(name, width - 0.6) for name in palette]
    longest = max(len(line) for label in labels for line in label.split("\n"))
    columns = max(1, int(width / (longest * LETTER_WIDTH + 0.2)))
    lines = math.ceil(len(labels) / columns) * max(label.count("\n") + 1 for label in labels)

    heights = [down * min(0.75 * width / across, 2.2) + 0.25, LINE_HEIGHT * lines + 0.1]
    figure = Figure((width, sum(heights)), layout="constrained")
    rows = figure.add_gridspec(2, height_ratios=heights)
    panels, legend = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])
    for place, env_id in enumerate(envs, 1):
        axes = panels.add_subplot(down, across, place)
        axes.set_title(_wrapped(env_id, width / across - 0.15))
        _draw_panel(axes, [run for run in runs if run.env_id == env_id], metric, palette)
    panels.supxlabel(figures.AXES["env_steps"], size="medium")
    panels.supylabel(metric.name, size="medium")
    keys = [Line2D([], [], color=color) for color in palette.values()]
    legend.legend(keys, labels, loc="center", ncols=columns, frameon=False, columnspacing=1)
    return figure


def draw_scores(runs: Sequence[Run], metric: Metric, width: float) -> Figure:
    """Each variant's mean score, with its interval."""
    palette, estimates = figures.colors(runs), scores.compare(runs, metric).score
    if not estimates:
        zero = scores.what_scores_zero(runs, metric)
        raise SettingError(
            f"there are no scores to draw, since no finished run beats {zero}; use --figure curves"
        )
    labels = [_wrapped(name, width / 2) for name in estimates]
    row_height = LINE_HEIGHT * max(label.count("\n") + 1.3 for label in labels)
    figure = Figure((width, row_height * len(labels) + 0.55), layout="constrained")
    axes = figure.add_subplot()
    for row, (variant, (value, low, high)) in enumerate(estimates.items()):
        axes.plot(value, row, "o", color=palette[variant], markersize=3)
        if low is not None and high is not None:
            axes.plot([low, high], [row, row], color=palette[variant])
    axes.set_yticks(range(len(labels)), labels)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    figure.supxlabel(f"score by {metric.key} (1 is the best run)", size="medium")
    if view := plotted.view_of_intervals(estimates.values()):
        axes.set_xlim(view.low, view.high)
        _note(axes, view)
    return figure


def _draw_panel(
    axes: Axes, runs: Sequence[Run], metric: Metric, palette: Mapping[str, str]
) -> None:
    drawn = list(plotted.curves(runs, metric.key, "env_steps"))
    for variant, x, y, _, unfinished in drawn:
        style = "o" if len(x) == 1 else ":" if unfinished else "-"
        axes.plot(x, y.mean(0), style, color=palette[variant], markersize=2)
        if len(y) > 1:
            axes.fill_between(x, y.min(0), y.max(0), color=palette[variant], alpha=0.15, lw=0)
    axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    axes.locator_params("y", min_n_ticks=3)
    if plotted.scale_of(metric.key) == "log":
        axes.set_yscale("log")
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
    if view := plotted.view_of_curves(drawn, metric.key, metric.sign):
        axes.set_ylim(view.low, view.high)
        _note(axes, view)


def _note(axes: Axes, view: plotted.View) -> None:
    axes.annotate(view.note, (1, 0.02), xycoords="axes fraction", ha="right", size="small")


def _wrapped(name: str, inches: float) -> str:
    return textwrap.fill(name, max(8, int(inches / LETTER_WIDTH)))
