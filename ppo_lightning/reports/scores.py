"""Scores over environments, with intervals from a bootstrap over each environment's seeds.

The scale is the PPO paper's (arXiv 1707.06347); the interquartile mean and the stratified
bootstrap follow Agarwal et al. (arXiv 2108.13264).
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ppo_lightning.reports.measure import EVALUATED, RETURN
from ppo_lightning.reports.metric import BY_RETURN, Metric
from ppo_lightning.reports.runs import Run
from ppo_lightning.reports.summary import notes

RESAMPLES = 5_000
#: One variant's scores: for each environment, one for each seed.
Scores = dict[str, np.ndarray]


class Estimate(NamedTuple):
    value: float
    low: float | None = None  #: of a 95% interval; None if some environment has one seed
    high: float | None = None


class Comparison(NamedTuple):
    """Each by variant, without those that have no score."""

    score: dict[str, Estimate]
    interquartile_mean: dict[str, Estimate]
    difference: dict[str, Estimate]  #: from the first variant


def compare(runs: Sequence[Run], metric: Metric = BY_RETURN) -> Comparison:
    table = normalized(runs, metric)
    first, scored = next(iter(table)), {name: own for name, own in table.items() if own}
    gaps = {name: difference(scored[name], table[first]) for name in scored if name != first}
    return Comparison(
        {name: mean_score(own) for name, own in scored.items()},
        {name: interquartile_mean(own) for name, own in scored.items()},
        {name: gap for name, gap in gaps.items() if gap},
    )


def scales(runs: Sequence[Run], metric: Metric = BY_RETURN) -> dict[str, tuple[float, float]]:
    """For each environment, the values that score 0 and 1: random play's, and the best run's.

    Random play may have the least cost of all, or earn more than a limit allows. So by any other
    metric, and where there are limits, the worst run scores 0.
    """
    found, counted = {}, [run for run in runs if metric.finals([run])]
    for env_id in dict.fromkeys(run.env_id for run in counted):
        own = [run for run in counted if run.env_id == env_id]
        within = [run for run in own if not metric.excess(run)] or own
        worst = min(metric.finals(own), key=lambda value: metric.sign * value)
        best = max(metric.finals(within), key=lambda value: metric.sign * value)
        from_random = metric.is_return and not has_limits(own, metric)
        found[env_id] = _random_return(own) if from_random else worst, best
    return found


def has_limits(runs: Sequence[Run], metric: Metric) -> bool:
    return metric.within_limits and any(run.measure.limits for run in runs)


def what_scores_zero(runs: Sequence[Run], metric: Metric) -> str:
    limited = {run.env_id for run in runs if has_limits([run], metric)}
    if not metric.is_return or limited == {run.env_id for run in runs}:
        return "the worst run"
    measured = any(run.random_return is not None for run in runs)
    zero = "an untrained policy" if measured else "the mean of the runs' first logged returns"
    return f"{zero} (under limits, the worst run)" if limited else zero


def normalized(runs: Sequence[Run], metric: Metric = BY_RETURN) -> dict[str, Scores]:
    """By variant. An environment where no run scores above 0 has no scale, and is left out.

    A run beyond its limits scores below 0, and nearer to -1 the further beyond them it is.
    """
    table: dict[str, dict[str, list[float]]] = {run.variant: {} for run in runs}
    ends = scales(runs, metric)
    limited = {run.env_id for run in runs if has_limits([run], metric)}
    for run in runs:
        for value in metric.finals([run]):
            zero, best = ends[run.env_id]
            if excess := metric.excess(run):
                score = 1 / (1 + excess) - 1
            elif metric.sign * (best - zero) > 0:
                score = (value - zero) / (best - zero) + 0.0  # never -0.0
            elif run.env_id in limited:  # only runs beyond their limits have earned more
                score = 1.0
            else:
                continue
            table[run.variant].setdefault(run.env_id, []).append(score)
    return {name: {env: np.array(own[env]) for env in own} for name, own in table.items()}


def caveats(runs: Sequence[Run], metric: Metric) -> list[str]:
    """Sentences on what the scores leave out."""
    table, envs = normalized(runs, metric), dict.fromkeys(run.env_id for run in runs)
    scored = [env for env in envs if any(env in own for own in table.values())]
    zero = what_scores_zero(runs, metric)
    found = [
        f"{env} is in no score: no run there beats {zero}." for env in envs if env not in scored
    ]
    for variant, own in table.items():
        if own and (lacking := [env for env in scored if env not in own]):
            found.append(f"The score of {variant} lacks {', '.join(lacking)}.")
    return [*notes(runs, metric), *(found if len(table) > 1 else [])]


def mean_score(scores: Scores) -> Estimate:
    """The paper's score. Each environment weighs the same, however many of its runs count."""
    return _estimate(list(scores.values()), _mean)


def interquartile_mean(scores: Scores) -> Estimate:
    def middle(*samples: np.ndarray, axis: int) -> Any:
        return stats.trim_mean(np.concatenate(samples, axis), 0.25, axis)

    return _estimate(list(scores.values()), middle)


def difference(scores: Scores, first: Scores) -> Estimate | None:
    """Of mean scores, over the environments that both have."""
    shared = [env for env in scores if env in first]

    def gap(*samples: np.ndarray, axis: int) -> Any:
        return _mean(*samples[: len(shared)], axis=axis) - _mean(*samples[len(shared) :], axis=axis)

    return _estimate([s[env] for s in (scores, first) for env in shared], gap) if shared else None


def _random_return(runs: Sequence[Run]) -> float:
    measured = [run.random_return for run in runs if run.random_return is not None]
    return float(np.mean(measured or [_first_return(run) for run in runs]))


def _first_return(run: Run) -> float:
    """Short episodes end first, so it waits while longer ones are pulling the mean down."""
    logged = run.metrics[RETURN if run.final_return is not None else EVALUATED]
    known = np.isfinite(logged)
    returns, lengths = logged[known], run.metrics.get("episode/length", 0 * logged)[known]
    change = np.diff(returns)
    settling = (change == 0) | ((change < 0) & (np.diff(lengths) > 0))
    return float(returns[np.cumprod(settling).sum()])


def _mean(*samples: np.ndarray, axis: int) -> Any:
    return np.mean([sample.mean(axis) for sample in samples], 0)


def _estimate(samples: list[np.ndarray], statistic: Callable[..., Any]) -> Estimate:
    value = float(statistic(*samples, axis=-1))
    if min(map(len, samples)) < 2:
        return Estimate(value)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # seeds that all score the same
        result = stats.bootstrap(
            samples, statistic, n_resamples=RESAMPLES, batch=500, method="percentile", rng=0
        )
    return Estimate(value, *map(float, result.confidence_interval))
