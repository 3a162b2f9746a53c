"""Fair samples of a run's own episodes.

The episodes that ended last are no fair sample, since short ones end first. So a trial takes the
episodes that *begin* in consecutive rollouts, and waits until every one of them has ended.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from tensordict import TensorDict

from ppo_lightning.callbacks.endings import LENGTH, read_episodes
from ppo_lightning.reports.measure import RETURN

SQUARED = "episode/squared_length"


class Endings(NamedTuple):
    """The episodes that ended in one rollout, over all processes, row by row."""

    row: np.ndarray  #: ``[N]``
    totals: dict[str, np.ndarray]  #: ``[N]`` for the return, the length and each cost
    is_carried: np.ndarray  #: ``[N]``, it began in an earlier rollout
    continues: np.ndarray  #: ``[B]``, an earlier rollout's episode is still going on
    is_playing: np.ndarray  #: ``[B]``, some episode is


def read_endings(played: TensorDict, costs: Sequence[str], was_playing: np.ndarray) -> Endings:
    """``was_playing`` is the last rollout's ``is_playing``, or empty if all episodes are new."""
    row, totals, goes_on = read_episodes(played)
    totals = {key: totals[key] for key in (RETURN, LENGTH, *costs) if key in totals}
    if len(was_playing) != len(goes_on):
        was_playing = np.zeros_like(goes_on)
    is_first = np.arange(len(row)) == row.searchsorted(row)
    continues = was_playing.copy()
    continues[row] = False
    return Endings(row, totals, is_first & was_playing[row], continues, continues | goes_on)


@dataclass
class Trial:
    """It takes in whole rollouts' episodes until it has ``size`` of them."""

    size: int
    expected_length: float | None = None  #: the ``usual_length`` of the trial before
    ended: int = 0
    awaited: list[int] = field(default_factory=list)  #: the rows whose episode belongs to it
    steps: int = 0  #: in each row, since it began
    means: dict[str, float] = field(default_factory=dict)
    spread: float = 0.0  #: the sum of the returns' squared deviations

    def add(self, endings: Endings, steps: int) -> None:
        awaited = np.zeros_like(endings.continues)
        awaited[self.awaited] = True
        is_open = self.is_open
        own = np.where(endings.is_carried, awaited[endings.row], is_open)
        awaited = np.where(endings.continues, awaited, endings.is_playing & is_open)
        self.awaited, self.steps = awaited.nonzero()[0].tolist(), self.steps + steps
        if own.any():
            totals = {key: values[own] for key, values in endings.totals.items()}
            self._count(totals | {SQUARED: totals[LENGTH] ** 2})

    def _count(self, totals: dict[str, np.ndarray]) -> None:
        """Welford's update, for many values at once."""
        returns, before = totals[RETURN], self.means.get(RETURN, 0)
        self.ended += len(returns)
        for key, values in totals.items():
            mean = self.means.get(key, 0)
            self.means[key] = mean + float((values - mean).sum()) / self.ended
        self.spread += float(((returns - before) * (returns - self.means[RETURN])).sum())

    @property
    def is_open(self) -> bool:
        return self.ended + len(self.awaited) < self.size

    @property
    def is_half_over(self) -> bool:
        """Whether about half of its episodes' steps have been taken."""
        if self.is_open:
            return 2 * self.ended >= self.size
        if self.expected_length is None:
            return self.ended >= len(self.awaited)
        return self.is_over or 2 * self.steps >= self.expected_length

    @property
    def usual_length(self) -> float:
        """Of the episode that a step belongs to, so long ones weigh more."""
        return self.means[SQUARED] / self.means[LENGTH]

    @property
    def awaits_few(self) -> bool:
        """So few that the episodes which have ended are nearly a fair sample."""
        return 4 * len(self.awaited) <= self.ended

    @property
    def is_over(self) -> bool:
        return not (self.is_open or self.awaited)

    @property
    def deviation(self) -> float:
        """Of its returns."""
        return math.sqrt(max(self.spread, 0) / self.ended)
