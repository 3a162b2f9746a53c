"""The numbers in a plot, whichever library draws it."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ppo_lightning.reports.runs import Run

POINTS = 120
#: An outlier is this many times further from the other values than they are from each other.
FAR = 5
#: The same for a whole run on the better side. One that merely wins is a result, and is shown.
FAR_AHEAD = 1000
#: The same for where runs begin. Quick learning is no spike.
FAR_START = 50
Line = tuple[np.ndarray, np.ndarray]


class Curve(NamedTuple):
    variant: str
    x: np.ndarray
    y: np.ndarray  #: a row for each run
    logged: list[np.ndarray]  #: each run's own values, where a spike is still one point
    unfinished: Run | None = None


class View(NamedTuple):
    """A part of an axis, and a sentence on what lies outside it."""

    low: float
    high: float
    note: str


def curves(runs: Sequence[Run], key: str, by: str) -> Iterator[Curve]:
    """One for each variant's finished runs, and one for each other run."""
    for variant in dict.fromkeys(run.variant for run in runs):
        own = [
            (run, line) for run in runs if run.variant == variant and (line := _xy(run, by, key))
        ]
        if finished := [line for run, line in own if run.status == "finished"]:
            yield Curve(variant, *_aligned(finished))
        for run, line in own:
            if run.status != "finished":
                yield Curve(variant, *_aligned([line]), run)


def scale_of(key: str) -> str:
    """Beta doubles and halves, and KL differs between objectives by factors of a thousand."""
    return "log" if key.endswith(("/beta", "policy/kl")) else "linear"


def view_of_curves(drawn: Sequence[Curve], key: str, better: int) -> View | None:
    logged = [values for curve in drawn for values in curve.logged]
    return view(logged, better) if scale_of(key) == "linear" else None


def view_of_intervals(estimates: Iterable[Sequence[float | None]]) -> View | None:
    return view([np.array([end for end in each if end is not None]) for each in estimates], 1)


def view(series: Sequence[np.ndarray], better: int = 0) -> View | None:
    """What to show, if a spike or one run among several would flatten the rest.

    Args:
        series: The values of each run.
        better: 1 if higher values are better, -1 if lower ones are, and 0 if neither.
    """
    lows, highs = np.sort([_without_spikes(values) for values in series], 0).T
    spare = int(len(series) >= 3)
    low, high = lows[spare], highs[-1 - spare]
    if better > 0 and highs[-1] - high < FAR_AHEAD * (high - low):
        high = highs[-1]
    if better < 0 and low - lows[0] < FAR_AHEAD * (high - low):
        low = lows[0]
    start = np.median([values[0] for values in series])
    if abs(start - low) < FAR_START * max(high - low, abs(low), abs(high)):
        low, high = min(low, start), max(high, start)
    values, span = np.concatenate(series), high - low
    bottom, top, outliers = values.min(), values.max(), []
    if bottom < low - FAR * span:
        outliers.append(bottom)
        bottom = values[values >= low - span].min()
    if top > high + FAR * span:
        outliers.append(top)
        top = values[values <= high + span].max()
    if span <= 0 or not outliers:
        return None
    beyond = " and ".join(f"{end:.3g}" for end in outliers)
    margin = (top - bottom) / 20
    return View(float(bottom - margin), float(top + margin), f"outliers reach {beyond}")


def _without_spikes(values: np.ndarray) -> tuple[float, float]:
    """The range that is left without the twentieth at each end."""
    ordered, dropped = np.sort(values), -(-len(values) // 20) if len(values) >= 5 else 0
    return ordered[dropped], ordered[-1 - dropped]


def _xy(run: Run, by: str, key: str) -> Line | None:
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


def _aligned(lines: list[Line]) -> tuple[np.ndarray, np.ndarray, list[np.ndarray]]:
    """From when every run has a value. One that ends sooner keeps its last."""
    start, end = max(x[0] for x, _ in lines), max(x[-1] for x, _ in lines)
    grid = lines[0][0] if len(lines) == 1 else np.unique(np.linspace(start, end, POINTS))
    return grid, np.array([np.interp(grid, x, y) for x, y in lines]), [y for _, y in lines]
