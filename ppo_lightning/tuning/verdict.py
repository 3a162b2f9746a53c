"""What the reruns show: each one's interval, the winner, and whether that beat the start.

With a few seeds a bootstrap is far too narrow, so these are Student's and Welch's intervals.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, variance

from scipy import stats

from ppo_lightning.reports.scores import Estimate
from ppo_lightning.reports.summary import number
from ppo_lightning.storage import names
from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.reruns import ENDED
from ppo_lightning.tuning.trials import START, Trial, best_first

RISK = 0.05


@dataclass(frozen=True)
class Finalist:
    trial: Trial
    runs: list[Trial]  #: its reruns that ended
    goal: Goal

    @property
    def scores(self) -> list[float]:
        """A diverged run counts with its last value, as in a report."""
        return [run.final[self.goal.key] for run in self.runs if self.goal.key in run.final]

    @property
    def mean(self) -> Estimate | None:
        return mean_of(self.scores) if self.scores else None

    @property
    def soundness(self) -> tuple[float, float]:
        """It ranks before the score: not breaking down, and then keeping the limits."""
        broken = [run.status == "diverged" or self.goal.key not in run.final for run in self.runs]
        return -fmean(broken), -fmean(self.goal.excess(run.final) for run in self.runs)

    @property
    def rank(self) -> tuple[float, ...]:
        return *self.soundness, self.goal.metric.sign * fmean(self.scores or [0])

    @property
    def cautious_rank(self) -> tuple[float, ...]:
        """With one standard error less, so that a steady config wins over one lucky seed."""
        error = stats.sem(self.scores) if len(self.scores) > 1 else math.inf
        return *self.soundness, self.rank[-1] - error

    @property
    def flaws(self) -> str:
        finished = [run for run in self.runs if run.status == "finished"]
        scored = [run for run in finished if self.goal.key in run.final]
        counts = {
            "diverged": len(self.runs) - len(finished),
            f"logged no {self.goal.key}": len(finished) - len(scored),
            "ended beyond a limit": sum(bool(self.goal.excess(run.final)) for run in scored),
        }
        total = len(self.runs)
        return " and ".join(f"{what} in {n} of {total} reruns" for what, n in counts.items() if n)


@dataclass(frozen=True)
class Verdict:
    winner: Trial
    words: str
    is_proven: bool  #: the winner beat the start, beyond what luck explains
    finalists: list[Finalist]  #: the start first
    gains: dict[int, Estimate]  #: the difference from the start, by trial


def judge(tuning: Tuning) -> Verdict:
    ended = [rerun for rerun in tuning.reruns if rerun.status in ENDED]
    finalists = [
        Finalist(tuning.trials[own], [each for each in ended if each.number == own], tuning.goal)
        for own in sorted({rerun.number for rerun in ended})
    ]
    enough = [each for each in finalists if len(each.runs) > 1]
    if len(enough) < 2 or enough[0].trial.number != START:
        return Verdict(*_unconfirmed(tuning), False, finalists, {})
    start, *rivals = enough
    gains = {
        # The best of several gets several chances, so they share the risk (Bonferroni).
        each.trial.number: difference(each.scores, start.scores, RISK / len(rivals))
        for each in rivals
        if min(len(each.scores), len(start.scores)) > 1
    }
    ahead = [each for each in rivals if each.rank > start.rank]
    ahead.sort(key=lambda each: each.cautious_rank, reverse=True)
    best = ahead[0] if ahead else start
    words, is_proven = _compared(ahead, start, gains)
    if best.flaws:
        words += f" It {best.flaws}."
    return Verdict(best.trial, words, is_proven, finalists, gains)


def _compared(
    ahead: list[Finalist], start: Finalist, gains: dict[int, Estimate]
) -> tuple[str, bool]:
    """``ahead`` has those that rank above the start, the winner first."""
    holds = f"{names.BEST_CONFIG} holds"
    if not ahead:
        return f"Nothing beat the starting config on fresh seeds, so {holds} that config.", False
    best, name = ahead[0], ahead[0].trial.name
    if best.soundness > start.soundness:
        words = f"{name} ranks above the starting config, which {start.flaws}. {holds} {name}."
        return words, not best.flaws

    def gap(each: Finalist) -> str:
        return f"{each.goal.key} differs by {with_interval(gains.get(each.trial.number))}"

    guess = (
        f"{name} leads: {gap(best)}. More --seeds would tell. {holds} {name}, as the best guess."
    )
    for each in ahead:
        if _excludes_zero(gains.get(each.trial.number)):
            words = f"{each.trial.name} beat the starting config on fresh seeds: {gap(each)}."
            if each is best:
                return f"{words} {holds} {name}.", not best.flaws
            return f"{words} With less certainty, {guess}", False
    return f"Nothing beat the starting config by more than luck explains. {guess}", False


def _excludes_zero(gain: Estimate | None) -> bool:
    return gain is not None and (gain.low or 0) * (gain.high or 0) > 0


def _unconfirmed(tuning: Tuning) -> tuple[Trial, str]:
    start, holds = tuning.trials[START], f"{names.BEST_CONFIG} holds"
    best = next(iter(best_first(tuning.trials, tuning.goal)), None)
    if best is None:
        return start, (
            f"No trial has finished with a value of {tuning.goal.key}, so {holds} the starting "
            "config. Allow more time, or more steps if no episode ended."
        )
    if tuning.values(best) == tuning.values(start):
        return start, f"Nothing beat the starting config in the trials, so {holds} that config."
    return best, (
        f"{best.name} did best in the trials, and {holds} it. That may be luck: the reruns on "
        "fresh seeds have not got far enough to tell."
    )


def mean_of(scores: Sequence[float]) -> Estimate:
    if len(scores) < 2:
        return Estimate(scores[0])
    return _interval(fmean(scores), variance(scores) / len(scores), len(scores) - 1, RISK)


def difference(scores: Sequence[float], others: Sequence[float], risk: float) -> Estimate:
    first, second = variance(scores) / len(scores), variance(others) / len(others)
    spread = first**2 / (len(scores) - 1) + second**2 / (len(others) - 1)
    freedom = (first + second) ** 2 / spread if spread else 1
    return _interval(fmean(scores) - fmean(others), first + second, freedom, risk)


def _interval(value: float, squared_error: float, freedom: float, risk: float) -> Estimate:
    half = float(stats.t.ppf(1 - risk / 2, freedom)) * math.sqrt(squared_error)
    return Estimate(value, value - half, value + half)


def with_interval(estimate: Estimate | None) -> str:
    if estimate is None or estimate.low is None:
        return number(estimate.value if estimate else None)
    return f"{number(estimate.value)} ({number(estimate.low)} to {number(estimate.high)})"
