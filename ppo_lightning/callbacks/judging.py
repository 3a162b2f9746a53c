"""Whether a run learned: its latest episodes against its first, with an allowance for noise."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ppo_lightning.reports.measure import ROUNDING, VERSUS, Measure
from ppo_lightning.reports.summary import number
from ppo_lightning.reports.verdict import Verdict

UNTRAINED, STARTING = "the untrained policy", "the starting policy"
#: The least episodes in a sample, and those after which it takes in no more.
FEWEST, ENOUGH = 8, 100
#: In standard errors. Noise alone exceeds it in about one comparison of 150.
ALLOWANCE = 2.5


class Sample(NamedTuple):
    """Of episodes' returns, or of one of their costs."""

    size: int = 0
    mean: float = 0.0
    spread: float = 0.0  #: the sum of squared deviations

    def joined(self, other: "Sample") -> "Sample":
        size, gap = self.size + other.size, other.mean - self.mean
        share = other.size / size
        spread = self.spread + other.spread + gap * gap * self.size * share
        return Sample(size, self.mean + gap * share, spread)

    @property
    def squared_error(self) -> float:
        """Of its mean."""
        return self.spread / (self.size - 1) / self.size

    @property
    def margin(self) -> float:
        return ALLOWANCE * math.sqrt(self.squared_error)


#: Each sample is of all the episodes that began in the rollout which began at these steps.
History = Sequence[tuple[int, Sample]]


class Change(NamedTuple):
    first: Sample
    latest: Sample

    @property
    def noise(self) -> float:
        """Student's or Welch's, whichever is wider: a few episodes may miss a rare reward."""
        first, latest = self
        variance = (first.spread + latest.spread) / (first.size + latest.size - 2)
        pooled = variance * (1 / first.size + 1 / latest.size)
        error = math.sqrt(max(pooled, first.squared_error + latest.squared_error))
        # The first term by which a quantile of Student's t exceeds the normal's.
        widening = 1 + (ALLOWANCE**2 + 1) / (4 * (min(first.size, latest.size) - 1))
        return ALLOWANCE * widening * error + ROUNDING * abs(first.mean)

    @property
    def sign(self) -> int:
        """1 for a rise and -1 for a fall, if it is more than noise."""
        gain = self.latest.mean - self.first.mean
        return 0 if abs(gain) <= self.noise else int(math.copysign(1, gain))

    def __str__(self) -> str:
        return f"from {number(self.first.mean)} to {number(self.latest.mean)}"


def change_in(history: History, since: int, until: int) -> Change | None:
    """From the first episodes to the latest, which must have begun in the run's second half."""
    half, quarter = since + (until - since) / 2, since + (until - since) / 4
    first = _joined((sample for steps, sample in history if steps < half), FEWEST)
    latest = _joined((sample for steps, sample in reversed(history) if steps >= half), ENOUGH)
    if min(first.size, latest.size) < FEWEST:
        return None
    # More episodes show a smaller change, but the policy that played them had begun to train.
    early = _joined((sample for steps, sample in history if steps < quarter), ENOUGH)
    change, wider = Change(first, latest), Change(early, latest)
    return wider if not change.sign and early.size > first.size and wider.sign else change


def _joined(samples: Iterable[Sample], size: int) -> Sample:
    total = Sample()
    for sample in samples:
        if total.size >= size:
            break
        total = total.joined(sample)
    return total


def judge(changes: Mapping[str, Change | None], measure: Measure, start: str) -> Verdict:
    """``changes`` has the measure's key and its costs. ``start`` names the first policy."""
    returns = changes.get(measure.key)
    costs = {key: change for key in measure.limits if (change := changes.get(key))}
    if returns is None:
        return Verdict("unknown", "Too few of its later episodes have ended to tell if it learned.")
    if measure.is_constant and not costs:
        finding = "The return cannot show learning, since it has the same sum in every game."
        return Verdict("unknown", finding)

    limits = measure.limits
    name = "The return against fixed opponents" if measure.key == VERSUS else "The return"
    evidence = f"{name} went {returns}" + "".join(
        f", and {key} {cost} (limit {number(limits[key])})" for key, cost in costs.items()
    )
    is_safer = any(_came_down(cost, limits[key], returns) for key, cost in costs.items())
    if is_safer or (returns.sign > 0 and not measure.is_constant):
        if any(_is_beyond(cost.latest, limits[key]) for key, cost in costs.items()):
            finding = f"It has gained on {start}, but is beyond a limit. {evidence}."
            return Verdict("beyond_limit", finding)
        return Verdict("learned", f"It learned, and is better than {start}. {evidence}.")
    if returns.sign < 0:
        return Verdict("worse", f"It is worse than {start}. {evidence}.")
    if returns.noise <= 10 * ROUNDING * abs(returns.first.mean) and not costs:
        evidence = f"Its first and latest episodes all earned {number(returns.first.mean)}"
    else:
        evidence += f"; noise alone moves the return by up to {number(returns.noise)}"
    finding = f"It is no better than {start}"
    if returns.latest.mean - returns.first.mean > returns.noise / 2:
        finding = f"It may be gaining, but beyond noise it is no better than {start}"
    return Verdict("no_better", f"{finding}. {evidence}.")


def _came_down(cost: Change, limit: float, returns: Change) -> bool:
    """Giving up return is no failure where a cost may have had to fall, and did."""
    first, latest = cost
    if cost.sign < 0:
        return first.mean + first.margin > limit
    return returns.sign < 0 and first.mean > limit >= latest.mean


def _is_beyond(cost: Sample, limit: float) -> bool:
    """A constraint holds its cost around the limit, so half of all samples lie a little above."""
    return cost.mean - limit > cost.margin + ROUNDING * abs(limit)
