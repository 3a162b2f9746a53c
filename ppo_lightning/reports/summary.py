"""What a report's tables hold, in every format."""

from collections.abc import Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from ppo_lightning.reports.metric import Metric
from ppo_lightning.reports.runs import Run


class Cell(NamedTuple):
    """The last values of one variant's runs in one environment."""

    mean: float | None
    deviation: float | None  #: the sample standard deviation, which needs two runs
    counted: int
    runs: int


def cells(runs: Sequence[Run], metric: Metric) -> dict[str, dict[str, Cell]]:
    """By variant, and then by environment."""
    envs = dict.fromkeys(run.env_id for run in runs)
    groups: dict[str, dict[str, list[Run]]] = {}
    for run in runs:
        groups.setdefault(run.variant, {env: [] for env in envs})[run.env_id].append(run)
    return {name: {env: _cell(own[env], metric) for env in own} for name, own in groups.items()}


def number(value: float | None) -> str:
    """Two decimals, unless they would hide a small value or follow a huge one."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.2f}" if value == 0 or 0.1 <= abs(value) < 1e9 else f"{value:.3g}"


def _cell(runs: Sequence[Run], metric: Metric) -> Cell:
    values = metric.finals(runs)
    deviation = stdev(values) if len(values) > 1 else None
    return Cell(fmean(values) if values else None, deviation, len(values), len(runs))
