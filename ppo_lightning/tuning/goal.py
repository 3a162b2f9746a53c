"""What trials are compared by. It is the starting config's, so no trial can change it."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ppo_lightning.reports.measure import Measure
from ppo_lightning.reports.metric import Metric
from ppo_lightning.reports.runs import Metrics, latest

#: The logged return and costs of a run, at one moment.
Figures = Mapping[str, float]


@dataclass(frozen=True)
class Goal:
    key: str
    limits: Mapping[str, float]
    lower_is_better: bool = False
    is_users: bool = False  #: ``key`` was given by --metric

    @property
    def metric(self) -> Metric:
        return Metric(self.key, self.lower_is_better)

    def excess(self, figures: Figures) -> float:
        return Measure(self.key, self.limits).excess(figures)

    def rank(self, figures: Figures) -> tuple[float, float]:
        """Higher is better: first by the limits, as for ``best.ckpt``, and then by ``key``."""
        return -self.excess(figures), self.metric.sign * figures[self.key]

    def final(self, metrics: Metrics) -> dict[str, float]:
        found = {key: latest(metrics, key) for key in (self.key, *self.limits)}
        return {key: value for key, value in found.items() if value is not None}

    def at(self, metrics: Metrics, env_steps: float) -> dict[str, float] | None:
        """After the first rollout that reached ``env_steps``, if one has."""
        reached = np.flatnonzero(metrics.get("env_steps", np.empty(0)) >= env_steps)
        if not reached.size:
            return None
        return self.final({key: column[: reached[0] + 1] for key, column in metrics.items()})
