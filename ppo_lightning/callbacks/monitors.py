"""Lets Lightning's callbacks log on the axis of ``env_steps``, and watch metrics that come late."""

import re
import sys
import warnings
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import (
    DeviceStatsMonitor,
    EarlyStopping,
    LearningRateMonitor,
    ModelCheckpoint,
    ThroughputMonitor,
)
from lightning.pytorch.utilities.model_helpers import is_overridden

from ppo_lightning.callbacks.evaluation import periodic_evaluations, validates
from ppo_lightning.errors import warn
from ppo_lightning.runtime import private

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

INTERVAL_READERS = (DeviceStatsMonitor, LearningRateMonitor, ThroughputMonitor)
#: These are logged only once episodes or games have ended.
LATE = ("episode/", "info/", "versus/", "team/", "agent/", "eval/return")


class Monitors(Callback):
    def __init__(self) -> None:
        self.interval: int | None = None
        self.awaiting_evaluation: list[EarlyStopping] = []
        #: The metrics that a callback watches, and that have not come yet.
        self.missing: set[str] = set()

    def setup(self, trainer: Trainer, pl_module: "OnPolicy", stage: str) -> None:
        # Each epoch is one batch, and its row is logged whatever the interval.
        warnings.filterwarnings("ignore", r"The number of training batches \(1\) is smaller")
        self.missing = {callback.monitor for callback in _watchers(trainer)} - {None}
        late = {key for key in self.missing if key.startswith(LATE)}
        for key in late:
            warnings.filterwarnings("ignore", f".*monitor='{re.escape(key)}'.*could not find")
        # A strict callback takes a metric that does not exist yet for a typo.
        for callback in trainer.early_stopping_callbacks:
            if callback.monitor in late:
                callback.strict = False
            elif callback.strict and periodic_evaluations(trainer):
                self.awaiting_evaluation.append(callback)

    def on_train_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if "eval/return" in self.missing and not validates(trainer):
            self.missing.remove("eval/return")
            warn(
                "A callback monitors eval/return, and this run plays no evaluation. Set "
                "eval_every, add PeriodicEvaluation(every), or monitor episode/return."
            )

    def on_train_epoch_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        private.set_logging_step(trainer, pl_module.env_steps)

    def on_train_batch_start(self, trainer: Any, pl_module: "OnPolicy", *_: Any) -> None:
        """Lightning would hold ``log_every_n_steps`` against the axis; count rollouts for it."""
        every = trainer.log_every_n_steps
        if every > 1 and any(isinstance(c, INTERVAL_READERS) for c in trainer.callbacks):
            self.interval = every
            due = (trainer.current_epoch + 1) % every == 0
            trainer.log_every_n_steps = 1 if due else sys.maxsize

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self._restore_interval(trainer)
        private.forget_validation(trainer)
        for callback in self.awaiting_evaluation:
            callback.strict = "eval/return" in pl_module.metrics
        self.missing -= trainer.callback_metrics.keys()
        if validates(trainer):
            return
        # Some, such as Optuna's, act only when validation ends. Without it, a rollout's end serves.
        for callback in filter(_may_wait_for_validation, _watchers(trainer)):
            if callback.monitor is None or callback.monitor in trainer.callback_metrics:
                callback.on_validation_end(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        # A resumed run may have logged it before.
        whole = pl_module.metrics and trainer.ckpt_path is None
        for key in sorted(self.missing - trainer.callback_metrics.keys()) if whole else ():
            nearest = ", ".join(get_close_matches(key, pl_module.metrics, 3, 0))
            warn(f"A callback monitors {key}, which was never logged; the nearest are {nearest}.")

    def on_validation_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        private.set_logging_step(trainer, pl_module.env_steps)

    def on_test_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.on_validation_start(trainer, pl_module)

    def on_exception(
        self, trainer: Trainer, pl_module: "OnPolicy", exception: BaseException
    ) -> None:
        self._restore_interval(trainer)

    def _restore_interval(self, trainer: Any) -> None:
        if self.interval is not None:
            trainer.log_every_n_steps, self.interval = self.interval, None


def _watchers(trainer: Any) -> list[Any]:
    """Lightning's convention: such a callback names its metric in ``monitor``."""
    return [c for c in trainer.callbacks if isinstance(getattr(c, "monitor", 0), str | None)]


def _may_wait_for_validation(callback: Callback) -> bool:
    """Lightning's two act in only one of their hooks. Any other that has both would act twice."""
    if isinstance(callback, EarlyStopping | ModelCheckpoint):
        return True
    return not is_overridden("on_train_epoch_end", callback, Callback)
