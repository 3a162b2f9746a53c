"""Plotly figures, as the plain data that plotly.js draws."""

import html
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from plotly.colors import hex_to_rgb, qualitative

from ppo_lightning.reports.runs import Run

POINTS = 120
AXES = {"env_steps": "environment steps", "time/elapsed": "seconds of training"}
Figure = dict[str, Any]


def colors(runs: Sequence[Run]) -> dict[str, str]:
    names = dict.fromkeys(run.variant for run in runs)
    return dict(zip(names, cycle([*qualitative.D3, *qualitative.Dark24]), strict=False))


def curves(runs: Sequence[Run], key: str, by: str, palette: Mapping[str, str]) -> Figure | None:
    """The mean and range of each variant's finished runs. Any other run is drawn alone, dotted."""
    traces: list[Figure] = []
    for variant, color in palette.items():
        own = [
            (run, line) for run in runs if run.variant == variant and (line := _xy(run, by, key))
        ]
        if finished := [line for run, line in own if run.status == "finished"]:
            traces += _band(finished, variant, color)
        for run, line in own:
            if run.status != "finished":
                (alone,) = _band([line], f"{variant}, seed {run.seed}: {run.status}", color)
                alone["line"]["dash"] = "dot"
                traces.append(alone)
    if not traces:
        return None
    # Beta doubles and halves, and KL differs between objectives by factors of a thousand.
    scale = "log" if key.endswith(("/beta", "policy/kl")) else "linear"
    return _figure(traces, {"title": {"text": AXES[by]}}, {"type": scale}, 240)


def intervals(estimates: Mapping[str, Any], palette: Mapping[str, str]) -> Figure:
    traces = []
    for row, (variant, (value, low, high)) in enumerate(estimates.items()):
        trace: Figure = {"x": [value], "y": [row], "mode": "markers", "name": _text(variant)}
        trace["marker"] = {"color": palette[variant], "size": 9}
        if low is not None:
            trace["error_x"] = {"array": [high - value], "arrayminus": [value - low]}
        traces.append(trace)
    rows = {"tickvals": list(range(len(traces))), "ticktext": [_text(name) for name in estimates]}
    rows_down = {"range": [len(traces) - 0.5, -0.5], "zeroline": False}
    return _figure(traces, {}, rows | rows_down, 70 + 28 * len(traces))


def _xy(run: Run, by: str, key: str) -> tuple[np.ndarray, np.ndarray] | None:
    if by not in run.metrics or key not in run.metrics:
        return None
    x, y = run.metrics[by], run.metrics[key]
    known = np.isfinite(x) & np.isfinite(y)
    x, y = x[known], y[known]
    if len(x) > 2 * POINTS:  # means of neighbours, between the true first and last points
        x, y = (
            np.array([v[0], *map(np.mean, np.array_split(v[1:-1], POINTS)), v[-1]]) for v in (x, y)
        )
    return (x, y) if len(x) else None


def _band(lines: list[tuple[np.ndarray, np.ndarray]], name: str, color: str) -> Iterator[Figure]:
    """From when every run has a value. One that ends sooner keeps its last."""
    start, end = max(x[0] for x, _ in lines), max(x[-1] for x, _ in lines)
    grid = lines[0][0] if len(lines) == 1 else np.unique(np.linspace(start, end, POINTS))
    values = np.array([np.interp(grid, x, y) for x, y in lines])
    if len(lines) > 1:
        yield {
            "x": _short(np.r_[grid, grid[::-1]]),
            "y": _short(np.r_[values.min(0), values.max(0)[::-1]]),
            "fill": "toself",
            "fillcolor": "rgba({}, {}, {}, 0.15)".format(*hex_to_rgb(color)),
            "mode": "none",
            "hoverinfo": "skip",
        }
    yield {
        "x": _short(grid),
        "y": _short(values.mean(0)),
        "name": _text(name),
        "mode": "lines" if len(grid) > 1 else "markers",
        "line": {"color": color, "width": 1.8},
        "marker": {"color": color},
    }


def _figure(traces: list[Figure], x: Figure, y: Figure, height: int) -> Figure:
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


def _text(name: str) -> str:
    """Plotly reads tags and links in a label."""
    return html.escape(name, quote=False)
