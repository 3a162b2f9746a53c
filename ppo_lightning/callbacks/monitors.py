"""Lets Lightning's callbacks log on the axis of ``env_steps``, and watch metrics that come late."""

import re
import sys
import warnings
from typing import Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ThroughputMonitor,
)

from ppo_lightning.callbacks.evaluation import periodic_evaluations
from ppo_lightning.runtime import private

INTERVAL_READERS = (DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor)


class Monitors(Callback):
    def __init__(self) -> None:
        self.interval: int | None = None
        self.awaiting_evaluation: list[EarlyStopping] = []

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        # Each epoch is one batch, and its row is logged whatever the interval.
        warnings.filterwarnings("ignore", r"The number of training batches \(1\) is smaller")
        late = ["episode/return", "episode/length", "eval/return"]
        late += [f"info/{key}" for key in getattr(pl_module.data, "info_keys", ())]
        for key in late:
            warnings.filterwarnings("ignore", f".*monitor='{re.escape(key)}'.*could not find")
        # A strict callback takes a metric that does not exist yet for a typo.
        for callback in trainer.early_stopping_callbacks:
            if callback.monitor in late:
                callback.strict = False
            elif callback.strict and periodic_evaluations(trainer):
                self.awaiting_evaluation.append(callback)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        private.set_logging_step(trainer, pl_module.env_steps)

    def on_train_batch_start(self, trainer: Any, pl_module: Any, *_: Any) -> None:
        """Lightning would hold ``log_every_n_steps`` against the axis; count rollouts for it."""
        every = trainer.log_every_n_steps
        if every > 1 and any(isinstance(c, INTERVAL_READERS) for c in trainer.callbacks):
            self.interval = every
            due = (trainer.current_epoch + 1) % every == 0
            trainer.log_every_n_steps = 1 if due else sys.maxsize

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._restore_interval(trainer)
        private.forget_validation(trainer)
        for callback in self.awaiting_evaluation:
            callback.strict = "eval/return" in pl_module.metrics

    def on_validation_start(self, trainer: Trainer, pl_module: Any) -> None:
        private.set_logging_step(trainer, pl_module.env_steps)

    on_test_start = on_validation_start

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self._restore_interval(trainer)

    def _restore_interval(self, trainer: Any) -> None:
        if self.interval is not None:
            trainer.log_every_n_steps, self.interval = self.interval, None
