"""A run's episodes, by the rollout in which they began.

Short episodes end first, so those that ended in a rollout are no fair sample. Those that began in
one are, once all of them have ended. Unlike a trial, this leaves out no episode in between.
"""

from typing import Any

import numpy as np

from ppo_lightning.callbacks.judging import ENOUGH, Sample

IDLE = -1


class Cohorts:
    """Of one total of each episode, such as its return. A rollout goes by its first env step."""

    def __init__(self) -> None:
        self.began = np.zeros(0, np.int64)  #: each row's episode, or ``IDLE``
        self.open: dict[int, Sample] = {}
        self.closed: list[tuple[int, Sample]] = []  #: the first and the latest, in order

    def add(
        self, steps: int, row: np.ndarray, totals: np.ndarray, goes_on: np.ndarray, group: int
    ) -> None:
        """Take in one rollout.

        Args:
            steps: At which it began.
            row: ``[N]``, sorted, for each episode that ended in it.
            totals: ``[N]``. An episode with NaN does not count.
            goes_on: ``[B]``, the row has taken a step since the last ending in it.
            group: So many rows in turn share a game or a prompt, and count once, by their mean.
        """
        if len(self.began) != len(goes_on):
            self.began, self.open = np.full(len(goes_on), IDLE), {}
        is_playing = self.began != IDLE  # an agent may wait for its turn through a whole rollout
        began = np.where(is_playing, self.began, steps)
        turn = np.arange(len(row)) - row.searchsorted(row)
        cohort = np.where(turn == 0, began[row], steps)
        began[row], is_playing[row] = steps, False
        is_playing |= goes_on
        self.began = np.where(is_playing, began, IDLE)

        if group > 1:
            shared = row // group * len(row) + turn
            _, first, unit = np.unique(shared, return_index=True, return_inverse=True)
            cohort, totals = cohort[first], np.bincount(unit, totals) / np.bincount(unit)
        counts = np.isfinite(totals)
        for key in set(cohort[counts].tolist()):
            own = totals[counts & (cohort == key)]
            mean = float(own.sum()) / len(own)
            sample = Sample(len(own), mean, float(np.square(own - mean).sum()))
            self.open[key] = self.open.get(key, Sample()).joined(sample)

        oldest = began[is_playing].min(initial=steps + 1)
        self.closed += [(key, self.open.pop(key)) for key in sorted(self.open) if key < oldest]
        del self.closed[ENOUGH:-ENOUGH]

    @property
    def is_waiting(self) -> bool:
        return bool((self.began != IDLE).any())

    def restart(self) -> None:
        """The episodes that were going on are lost, and without them their cohorts are unfair."""
        self.began, self.open = self.began[:0], {}

    def state_dict(self) -> dict[str, Any]:
        return {
            "began": self.began.tolist(),
            "open": [[key, *sample] for key, sample in self.open.items()],
            "closed": [[key, *sample] for key, sample in self.closed],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.began = np.array(state["began"], np.int64)
        self.open = {key: Sample(*sample) for key, *sample in state["open"]}
        self.closed = [(key, Sample(*sample)) for key, *sample in state["closed"]]
