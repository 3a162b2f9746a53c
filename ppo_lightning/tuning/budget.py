"""How much a search may do, and how its minutes are divided between trials and reruns."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import median, median_low

from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.trials import Trial, best_first

MAX_TRIALS = 10_000
#: The most of the time that is kept for reruns.
RERUN_SHARE = 0.5
#: For runs that take longer than their trial did.
MARGIN = 1.15


@dataclass(frozen=True)
class Limits:
    trials: int | None
    minutes: float | None
    jobs: int
    top: int  #: trials to rerun
    seeds: int  #: for each of those, and for the start


class Budget:
    """Its clock goes on from where the folder's earlier commands left it."""

    def __init__(self, limits: Limits, tuning: Tuning, began: float) -> None:
        self.limits, self.tuning = limits, tuning
        self.zero = began - tuning.seconds

    @property
    def spent(self) -> float:
        return time.monotonic() - self.zero

    @property
    def left(self) -> float:
        return math.inf if self.limits.minutes is None else 60 * self.limits.minutes - self.spent

    @property
    def left_for_trials(self) -> float:
        """Nothing is kept for reruns until there is a trial to rerun."""
        start, *others = self.tuning.trials
        leaders = best_first(others, self.tuning.goal)[: self.limits.top]
        if self.limits.minutes is None or not leaders:
            return self.left
        needed = self.seconds_for([start, *leaders] * self.limits.seeds)
        return self.left - min(needed, RERUN_SHARE * 60 * self.limits.minutes)

    def has_time_for_a_trial(self) -> bool:
        finished = [trial for trial in self.tuning.trials if trial.status == "finished"]
        usual = median(trial.seconds for trial in finished) + self._overhead if finished else 0
        return self.left_for_trials > usual

    def seconds_for(self, trials: Iterable[Trial]) -> float:
        """To run each of these once more."""
        each = [trial.seconds + self._overhead for trial in trials]
        return MARGIN * max([sum(each) / self.limits.jobs, *each])

    @property
    def _overhead(self) -> float:
        known = [trial.overhead for trial in self.tuning.trials if trial.overhead is not None]
        return median_low(known) if known else 0  # the first run also waits for the imports
