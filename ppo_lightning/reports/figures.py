"""Plotly figures, as the plain data that plotly.js draws."""

import html
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from plotly.colors import hex_to_rgb, qualitative

from ppo_lightning.reports import plotted
from ppo_lightning.reports.runs import Run

AXES = {"env_steps": "environment steps", "time/elapsed": "seconds of training"}
POINTS = plotted.POINTS  # a released name
Figure = dict[str, Any]


def colors(runs: Sequence[Run]) -> dict[str, str]:
    names = dict.fromkeys(run.variant for run in runs)
    return dict(zip(names, cycle([*qualitative.D3, *qualitative.Dark24]), strict=False))


def curves(
    runs: Sequence[Run], key: str, by: str, palette: Mapping[str, str], better: int = 0
) -> Figure | None:
    """The mean and range of each variant's finished runs. Any other run is drawn alone, dotted."""
    drawn = list(plotted.curves(runs, key, by))
    if not drawn:
        return None
    traces = [trace for curve in drawn for trace in _band(curve, palette[curve.variant])]
    x, y = {"title": {"text": AXES[by]}}, {"type": plotted.scale_of(key)}
    return narrowed(
        make_figure(traces, x, y, 240), "yaxis", plotted.view_of_curves(drawn, key, better)
    )


def intervals(estimates: Mapping[str, Any], palette: Mapping[str, str]) -> Figure:
    traces = []
    for row, (variant, (value, low, high)) in enumerate(estimates.items()):
        trace: Figure = {"x": [value], "y": [row], "mode": "markers", "name": as_label(variant)}
        trace["marker"] = {"color": palette[variant], "size": 9}
        if low is not None:
            trace["error_x"] = {"array": [high - value], "arrayminus": [value - low]}
        traces.append(trace)
    rows = {
        "tickvals": list(range(len(traces))),
        "ticktext": [as_label(name) for name in estimates],
    }
    rows_down = {"range": [len(traces) - 0.5, -0.5], "zeroline": False}
    figure = make_figure(traces, {}, rows | rows_down, 70 + 28 * len(traces))
    return narrowed(figure, "xaxis", plotted.view_of_intervals(estimates.values()))


def _band(curve: plotted.Curve, color: str) -> Iterator[Figure]:
    name, x, y, _, run = curve
    if len(y) > 1:
        yield {
            "x": _short(np.r_[x, x[::-1]]),
            "y": _short(np.r_[y.min(0), y.max(0)[::-1]]),
            "fill": "toself",
            "fillcolor": "rgba({}, {}, {}, 0.15)".format(*hex_to_rgb(color)),
            "mode": "none",
            "hoverinfo": "skip",
        }
    yield {
        "x": _short(x),
        "y": _short(y.mean(0)),
        "name": as_label(f"{name}, seed {run.seed}: {run.status}" if run else name),
        "mode": "lines" if len(x) > 1 else "markers",
        "line": {"color": color, "width": 1.8, "dash": "dot" if run else "solid"},
        "marker": {"color": color},
    }


def narrowed(figure: Figure, axis: str, view: plotted.View | None) -> Figure:
    if view:
        figure["layout"][axis]["range"] = [view.low, view.high]
        figure["note"] = view.note
    return figure


def make_figure(traces: list[Figure], x: Figure, y: Figure, height: int) -> Figure:
    axis = {"automargin": True, "exponentformat": "SI", "minexponent": 4}
    layout = {
        "xaxis": axis | x,
        "yaxis": axis | y,
        "height": height,
        "margin": {"l": 45, "r": 15, "t": 10, "b": 35},
        "showlegend": False,
        "hoverlabel": {"namelength": -1},
    }
    return {"data": traces, "layout": layout}


def _short(values: np.ndarray) -> list[float]:
    return [float(f"{value:.5g}") for value in values]


def as_label(name: str) -> str:
    """Plotly reads tags and links in a label."""
    return html.escape(name, quote=False)
