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


class KLTarget(Schedule):
    """A learning rate that is steered, after each update, so that ``policy/kl`` meets a target.

    One rate moves the policy too far on one task and too little on another; one KL does not.

    Args:
        target: The KL of an update at the start of the run.
        end: That at its end. In between, the target falls in a straight line.
        most: The rate rises to at most this many times its configured value.
    """

    #: The rate changes by this power of target / KL, which smooths the noise of one update.
    GAIN = 0.25
    LEAST = 1e-3

    def __init__(self, target: float = 0.03, end: float = 0.003, most: float = 3.0) -> None:
        require_positive("target", target)
        require_positive("end", end)
        require_range("most", most, 1)
        self.target = target
        self.end = end
        self.most = most

    def value(self, start: float, progress: float) -> float:
        self.state["wanted"] = Linear(self.end).value(self.target, progress)
        return start * self.state.get("factor", 1.0)

    def adapt(self, metrics: Mapping[str, float]) -> None:
        wanted = self.state["wanted"]
        kl = min(max(metrics["policy/kl"], wanted / 4), wanted * 16)
        factor = self.state.get("factor", 1.0) * (wanted / kl) ** self.GAIN
        self.state["factor"] = min(max(factor, self.LEAST), self.most)
