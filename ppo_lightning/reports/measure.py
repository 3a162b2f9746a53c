"""What makes one policy better than another. ``best.ckpt``, reports and studies all go by it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

RETURN, EVALUATED, VERSUS = "episode/return", "eval/return", "versus/fixed/return"
#: Costs are summed in float32, so one that equals its limit may be logged just above it.
ROUNDING = 1e-6


@dataclass(frozen=True)
class Measure:
    """The highest ``key`` within every limit is best. Of those beyond a limit, the nearest is.

    Attributes:
        key: The logged return that counts.
        limits: The most that each logged cost may be.
        is_constant: The return says nothing about skill, so only the limits count.
    """

    key: str = RETURN
    limits: Mapping[str, float] = field(default_factory=dict)
    is_constant: bool = False

    def excess(self, values: Mapping[str, float]) -> float:
        """How far the costs lie beyond their limits, in shares of each. Unknown is infinite."""
        total = 0.0
        for key, limit in self.limits.items():
            share = (values.get(key, math.inf) - limit) / (abs(limit) or 1)
            total += share if share > ROUNDING else 0
        return total

    def rank(self, values: Mapping[str, float], allowance: float = 0) -> tuple[float, float]:
        """Higher is better. ``allowance`` is added to the return."""
        score = 0 if self.is_constant else values.get(self.key, -math.inf) + allowance
        return -self.excess(values), score
