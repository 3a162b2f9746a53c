"""What a report's tables hold, in every format."""

from collections import Counter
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


def beyond_limits(runs: Sequence[Run], metric: Metric) -> Counter[tuple[str, str]]:
    """How many of the runs that count ended so, by variant and environment."""
    beyond = (run for run in runs if metric.finals([run]) and metric.excess(run))
    return Counter((run.variant, run.env_id) for run in beyond)


def notes(runs: Sequence[Run], metric: Metric) -> list[str]:
    """Sentences on the final values that are no measure of success."""
    found = [
        f"{variant} ended beyond a limit in {count} of its runs on {env_id}. Such a run scores "
        "below 0, whatever its return."
        for (variant, env_id), count in beyond_limits(runs, metric).items()
    ]
    constant = dict.fromkeys(run.variant for run in runs if run.measure.is_constant)
    if constant and metric.is_return:
        found.append(
            f"The return of {', '.join(constant)} shows no skill, since one policy plays every "
            "side of a game with a constant sum. --data.opponents=SelfPlay measures it."
        )
    return found


def number(value: float | None) -> str:
    """Two decimals, unless they would hide a small value or follow a huge one."""
    if value is None:
        return "\N{EN DASH}"
    return f"{value:,.2f}" if value == 0 or 0.1 <= abs(value) < 1e9 else f"{value:.3g}"


def _cell(runs: Sequence[Run], metric: Metric) -> Cell:
    values = metric.finals(runs)
    deviation = stdev(values) if len(values) > 1 else None
    return Cell(fmean(values) if values else None, deviation, len(values), len(runs))
