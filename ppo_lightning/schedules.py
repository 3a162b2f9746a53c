"""Schedules: a setting's value as a function of how much of ``total_steps`` is done."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from types import FunctionType
from typing import Any

import torch
from torch.optim import lr_scheduler

from ppo_lightning.errors import SettingError, first_line, require_positive, require_range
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


class Exponential(Schedule):
    """From the configured value to ``end``, by the same factor in each part of the run.

    Args:
        end: The final value.
    """

    def __init__(self, end: float) -> None:
        require_positive("end", end)
        self.end = end

    def value(self, start: float, progress: float) -> float:
        if start <= 0:
            raise SettingError(f"Exponential cannot move a setting of {start}; use Linear")
        return math.pow(start, 1 - progress) * math.pow(self.end, progress)


class KLTarget(Schedule):
    """A learning rate that is steered, after each update, so that ``policy/kl`` meets a target.

    One rate moves the policy too far on one task and too little on another; one KL does not.
    The rate starts at its configured value. The critic shares it.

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


class TorchSchedule(Schedule):
    """One of torch's schedulers, which takes a step after each update.

    Args:
        scheduler: Its name in ``torch.optim.lr_scheduler``, or a function from an optimiser to it.
        arguments: Further arguments for it, such as ``{"T_max": 100}``.
        monitor: The metric that ``ReduceLROnPlateau`` reads.
    """

    def __init__(
        self,
        scheduler: str | Callable[..., Any],
        arguments: dict[str, Any] | None = None,
        monitor: str = "episode/return",
    ) -> None:
        self.make: Any = scheduler
        if isinstance(scheduler, str):
            self.make = getattr(lr_scheduler, scheduler, None)
            if not _is_scheduler_class(self.make):
                raise SettingError(
                    f"torch has no scheduler '{scheduler}'; name one such as CosineAnnealingLR"
                )
        self.arguments, self.monitor = arguments or {}, monitor
        self._scheduler: Any = None

    def value(self, start: float, progress: float) -> float:
        if self._scheduler is None or self._steps > self.state.get("updates", 0):
            self._begin(start)
        # After a resume it takes all earlier steps again, so any scheduler comes back exactly.
        while self._steps < self.state.get("updates", 0):
            self._step()
        rate = float(self._scheduler.optimizer.param_groups[0]["lr"])
        return rate if start == self._start else rate * start / (self._start or 1)

    def adapt(self, metrics: Mapping[str, float]) -> None:
        updates = int(self.state.get("updates", 0))
        if isinstance(self._scheduler, lr_scheduler.ReduceLROnPlateau):
            if self.monitor not in metrics:  # such as before the first episode has ended
                return
            self.state[f"seen {updates}"] = metrics[self.monitor]
        self.state["updates"] = updates + 1

    def _begin(self, start: float) -> None:
        optimizer = torch.optim.SGD([torch.zeros(0)], start)
        try:
            self._scheduler = self.make(optimizer, **self.arguments)
        except (TypeError, ValueError) as error:
            raise SettingError(
                f"cannot make the scheduler ({first_line(error)}); mend its arguments"
            ) from error
        optimizer.step()  # or the scheduler warns that it came first
        self._start, self._steps = start, 0

    def _step(self) -> None:
        seen = self.state.get(f"seen {self._steps}")
        self._scheduler.step(*([] if seen is None else [seen]))
        self._steps += 1


def as_schedule(value: Any) -> Any:
    """What makes one of torch's schedulers, as a schedule. Anything else passes through."""
    is_partial = isinstance(value, partial) and not value.args
    make, arguments = (value.func, value.keywords) if is_partial else (value, {})
    if _is_scheduler_class(make) and make.__module__ == lr_scheduler.__name__:
        return TorchSchedule(make.__name__, arguments)
    if _is_scheduler_class(make) or isinstance(value, partial | FunctionType):
        return TorchSchedule(value)
    return value


def _is_scheduler_class(value: Any) -> bool:
    return isinstance(value, type) and issubclass(value, lr_scheduler.LRScheduler)
