"""The plots of a search's page."""

from collections.abc import Callable, Mapping

import numpy as np

from ppo_lightning.reports import plotted
from ppo_lightning.reports.figures import Figure, as_label, make_figure, narrowed
from ppo_lightning.tuning.ranges import Choices, as_typed
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.trials import START, Trial

#: The colour, plotly's symbol and the legend's character for each kind of trial.
MARKS = {
    "start": ("#222222", "star", "\N{BLACK STAR}"),
    "finished": ("#1f77b4", "circle", "\N{BLACK CIRCLE}"),
    "beyond a limit": ("#d98200", "diamond", "\N{BLACK DIAMOND}"),
    "stopped early": ("#8c8c8c", "circle-open", "\N{WHITE CIRCLE}"),
    "broke down": ("#d62728", "x", "\N{MULTIPLICATION X}"),
}
LONGEST_TICK = 18


def kind_of(trial: Trial, tuning: Tuning) -> str:
    if trial.status in ("diverged", "failed"):
        return "broke down"
    if trial.status != "finished":
        return "stopped early"
    if trial.number == START:
        return "start"
    return "beyond a limit" if tuning.goal.excess(trial.final) else "finished"


def history(tuning: Tuning) -> Figure:
    axis = {"title": {"text": "trial"}, "dtick": 1 + len(tuning.trials) // 15, "zeroline": False}
    return _scatter(tuning, lambda trial: trial.number, axis)


def against(tuning: Tuning, name: str) -> Figure:
    """Each trial's result, over its value of one setting."""
    own = tuning.space[name]
    axis: Figure = {"zeroline": False}
    if isinstance(own, Choices):
        ticks = [as_label(_shortened(as_typed(value))) for value in own.values]
        axis |= {"tickvals": list(range(len(ticks))), "ticktext": ticks}
        axis["range"] = [-0.5, len(ticks) - 0.5]
    elif own.log:
        axis |= {"type": "log", "dtick": "D2" if own.high < 1000 * own.low else 1}
        axis["tickformat"] = "~g"
    return _scatter(tuning, lambda trial: own.position(tuning.values(trial)[name]), axis)


def importance(shares: Mapping[str, float]) -> Figure:
    rows = list(range(len(shares)))
    bars = {"type": "bar", "orientation": "h", "x": list(shares.values()), "y": rows}
    look = {"text": [f"{share:.0%}" for share in shares.values()], "hoverinfo": "skip"}
    y = {"tickvals": rows, "ticktext": [f"{as_label(name)} " for name in shares]}
    x = {"tickformat": ".0%", "range": [0, 1]}
    return _roomy([bars | look], x, y | {"autorange": "reversed"}, 75 + 28 * len(rows))


def _scatter(tuning: Tuning, x_of: Callable[[Trial], float | None], axis: Figure) -> Figure:
    key, traces = tuning.goal.key, []
    shown = [trial for trial in tuning.trials if key in trial.final and x_of(trial) is not None]
    for kind, (color, symbol, _) in reversed(MARKS.items()):
        if own := [trial for trial in shown if kind_of(trial, tuning) == kind]:
            traces.append(
                {
                    "x": [x_of(trial) for trial in own],
                    "y": [trial.final[key] for trial in own],
                    "text": [f"{trial.name}: {trial.status}" for trial in own],
                    "hoverinfo": "text+y",
                    "mode": "markers",
                    "marker": {"color": color, "symbol": symbol, "size": 9},
                }
            )
    scores = [np.array([trial.final[key]]) for trial in shown]
    view = plotted.view(scores, tuning.goal.metric.sign) if scores else None
    return narrowed(_roomy(traces, axis, {}, 250), "yaxis", view)


def _roomy(traces: list[Figure], x: Figure, y: Figure, height: int) -> Figure:
    """The best marks lie at the top, where plotly's buttons would cover them."""
    figure = make_figure(traces, x, y, height)
    figure["layout"]["margin"]["t"] = 28
    return figure


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_TICK else f"\N{HORIZONTAL ELLIPSIS}{text[-LONGEST_TICK:]}"
