"""One rollout's row of metrics, as loggers and callbacks get it."""

import math
import time
from collections.abc import Mapping

import torch
from lightning.pytorch import Trainer

from ppo_lightning.errors import DivergedError

ON_THE_BAR = ("env_steps", "episode/return")


class Row:
    def __init__(self) -> None:
        self.values: dict[str, float] = {}
        self._epoch = -1
        self._written = -1
        self._logged: set[str] = set()

    def restart(self) -> None:
        """A new fit counts its epochs anew."""
        self._epoch = self._written = -1

    def add(self, trainer: Trainer, metrics: Mapping[str, float]) -> None:
        known = trainer.callback_metrics
        if self._epoch != trainer.current_epoch:
            # Left in place, an old eval/return would count as a new one to a monitoring callback.
            for key in self.values:
                known.pop(key, None)
            self.values, self._epoch = {}, trainer.current_epoch
        for key, value in metrics.items():
            self.values[key] = value if type(value) is int else float(value)
        tensors = torch.tensor([self.values[key] for key in metrics], dtype=torch.float64)
        known.update(zip(metrics, tensors.unbind(), strict=True))

    def takes(self, trainer: Trainer, name: str) -> bool:
        """Whether a ``self.log`` of this moment is in time to join the row, which then holds it."""
        in_time = trainer.training and self._written != trainer.current_epoch
        if in_time:
            self._logged |= {name, f"{name}_step", f"{name}_epoch"}
        return in_time

    def write(self, trainer: Trainer, env_steps: int) -> None:
        known = trainer.callback_metrics
        row = self.values | {key: float(known[key]) for key in sorted(self._logged & known.keys())}
        for logger in trainer.loggers:
            logger.log_metrics(dict(row), step=env_steps)
        trainer.logged_metrics.update({key: known[key] for key in row.keys() & known.keys()})
        trainer.progress_bar_metrics.update({key: row[key] for key in ON_THE_BAR if key in row})
        self._written, self._logged = trainer.current_epoch, set()


class Clock:
    """Seconds of training, and the speed since the last lap."""

    def __init__(self, earlier: float = 0.0) -> None:
        self._earlier = earlier
        self._started: float | None = None
        self._lap = (0, earlier)

    @property
    def elapsed(self) -> float:
        if self._started is None:
            return self._earlier
        return self._earlier + time.perf_counter() - self._started

    def start(self, env_steps: int) -> None:
        self._started = time.perf_counter()
        self._lap = (env_steps, self._earlier)

    def stop(self) -> None:
        self._earlier, self._started = self.elapsed, None

    def lap(self, env_steps: int) -> dict[str, float]:
        (steps, then), now = self._lap, self.elapsed
        self._lap = (env_steps, now)
        seconds = max(now - then, 1e-6)  # a coarse clock may not have moved
        return {"time/elapsed": now, "time/steps_per_second": (env_steps - steps) / seconds}


def require_finite(metrics: Mapping[str, float], env_steps: int) -> None:
    for key, value in metrics.items():
        if key.endswith(("/loss", "policy/kl", "gradient_norm")) and not math.isfinite(value):
            raise DivergedError(
                f"{key} became {value} at {env_steps:,} steps. The last checkpoint is "
                "from before this update; try a lower learning rate"
            )
