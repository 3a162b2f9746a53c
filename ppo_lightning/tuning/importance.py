"""A setting's importance: the share of the variance in trials' ranks that it explains alone.

That is the adjusted R² of a parabola in its position, or of a mean for each unordered choice.
Optuna's PED-ANOVA takes a setting on which the sampler has settled for one that does not matter.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.ranges import Choices, Interval, Range
from ppo_lightning.tuning.trials import Trial, places

FEWEST_TRIALS = 10


def importances(
    space: Mapping[str, Range], trials: Sequence[Trial], goal: Goal
) -> dict[str, float]:
    """The highest first. Empty if the trials cannot tell."""
    ended = [trial for trial in trials if trial.is_settled and trial.point]
    ranks = np.array(places(ended, goal))
    if len(ended) < FEWEST_TRIALS or not ranks.var():
        return {}
    points = [trial.point for trial in ended if trial.point]
    shares = {
        name: _explained(_features(own, np.array([point[name] for point in points])), ranks)
        for name, own in space.items()
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def _features(own: Range, positions: np.ndarray) -> np.ndarray:
    if isinstance(own, Choices) and not own.is_ordered:
        return np.eye(len(own.values))[positions.astype(int)]
    x = np.log(positions) if isinstance(own, Interval) and own.log else positions
    return np.vander((x - x.mean()) / (x.std() or 1), 3)


def _explained(features: np.ndarray, ranks: np.ndarray) -> float:
    weights, _, fitted, _ = np.linalg.lstsq(features, ranks, rcond=None)
    if fitted >= len(ranks):
        return 0.0
    unexplained = np.square(ranks - features @ weights).sum() / (len(ranks) - fitted)
    return max(0.0, float(1 - unexplained / ranks.var(ddof=1)))
