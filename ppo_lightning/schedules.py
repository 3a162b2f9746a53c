"""Schedules: a setting's value as a function of how much of ``total_steps`` is done."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property

from ppo_lightning.errors import require_positive, require_range
from ppo_lightning.runtime.recorded import Recorded


class Schedule(ABC, metaclass=Recorded):
    """Moves ``learning_rate``, or a part's coefficient, over a run."""

    @abstractmethod
    def value(self, start: float, progress: float) -> float:
        """The value at ``progress`` (0 to 1), for a setting configured as ``start``."""

    def adapt(self, metrics: Mapping[str, float]) -> None:
        """Called once after each update, with that rollout's metrics averaged over processes."""

    @cached_property
    def state(self) -> dict[str, float]:
        """Numbers that ``adapt`` changes. Checkpoints keep them."""
        return {}


class Constant(Schedule):
    """Keeps the configured value: switches off a schedule that a config file sets."""

    def value(self, start: float, progress: float) -> float:
        return start


class Linear(Schedule):
    """A straight line from the configured value to ``end``.

    Args:
        end: The final value.
        until: The share of the run after which the value stays at ``end``.
    """

    def __init__(self, end: float = 0.0, until: float = 1.0) -> None:
        require_range("end", end, 0)
        require_positive("until", until)
        self.end = end
        self.until = until

    def value(self, start: float, progress: float) -> float:
        return self.end + (start - self.end) * self.remaining(min(1.0, progress / self.until))

    def remaining(self, progress: float) -> float:
        return 1 - progress


class Cosine(Linear):
    """Half a cosine wave from the configured value to ``end``."""

    def remaining(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2
