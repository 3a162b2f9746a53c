"""``last.ckpt`` and ``best.ckpt``, and stopping cleanly when a signal asks."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ppo_lightning import checkpoints, processes
from ppo_lightning.callbacks.evaluation import PeriodicEvaluation
from ppo_lightning.errors import require_range
from ppo_lightning.files import write_atomically


class RunCheckpoints(Checkpoint):
    """Saves between rollouts: after the first, at an interval, at the end, and on a signal.

    ``best.ckpt`` holds the policy alone. It waits in memory for the next save, because the return
    improves on most rollouts of a young run.
    """

    def __init__(self, folder: Path, seconds: float = 60.0, config: str | None = None) -> None:
        require_range("checkpoint_seconds", seconds, 0)
        self.folder = folder
        self.seconds = seconds
        self.config = config
        self.best_return = -math.inf
        self.best_key = "episode/return"
        self.unsaved_best: dict[str, Any] | None = None
        #: The signal that stopped the run, if one did.
        self.stopped_by: int | None = None
        self.exits = True
        self._received = 0
        self._handlers: dict[int, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"best_return": self.best_return, "best_key": self.best_key}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best_return, self.best_key = state_dict["best_return"], state_dict["best_key"]

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: Any, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint["config"] = self.config

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.saved_at, self.saved_steps = -math.inf, pl_module.env_steps
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        key = (
            "eval/return"
            if any(isinstance(c, PeriodicEvaluation) for c in callbacks)
            else "episode/return"
        )
        if key != self.best_key or not (self.folder / "best.ckpt").exists():
            self.best_key, self.best_return = key, -math.inf
        if threading.current_thread() is threading.main_thread():
            # Lightning's own handlers save in mid-update, or not at all, and can hang DDP.
            wanted = [signal.SIGTERM, signal.SIGINT, *filter(None, [requeue_signal(trainer)])]
            self._handlers = {number: signal.signal(number, self._on_signal) for number in wanted}
        if trainer.received_sigterm:  # it came while Lightning's handler was still in place
            trainer._signal_connector.received_sigterm = False
            self._received = signal.SIGTERM

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if (value := pl_module.metrics.get(self.best_key, -math.inf)) > self.best_return:
            self.best_return = value
            self.unsaved_best = _policy_checkpoint(pl_module)
        due = time.monotonic() - self.saved_at >= self.seconds
        dues, signals = zip(*processes.gather((due, int(self._received))), strict=True)
        if any(signals) and pl_module.env_steps < pl_module.data.total_steps:
            self.stopped_by = max(signals)
            trainer.should_stop = True
            trainer.fit_loop.min_epochs = trainer.fit_loop.epoch_loop.min_steps = None
        if any(dues) or trainer.should_stop:
            self._save(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.saved_steps != pl_module.env_steps:
            self._save(trainer, pl_module)
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def teardown(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if self.stopped_by and self.exits:  # or the script would go on as if the run had finished
            raise SystemExit(128 + self.stopped_by)

    def _save(self, trainer: Trainer, pl_module: Any) -> None:
        # trainer.save_checkpoint would go through a temporary file on another file system.
        checkpoint = trainer._checkpoint_connector.dump_checkpoint(weights_only=False)
        if trainer.is_global_zero:
            best, last = self.folder / "best.ckpt", self.folder / "last.ckpt"
            if self.best_return == -math.inf:  # nothing to go by yet, so the latest is the best
                self.unsaved_best = _policy_checkpoint(pl_module)
            if self.unsaved_best is not None:
                record = self.unsaved_best | {"config": self.config}
                write_atomically(best, lambda path: torch.save(record, path))
            write_atomically(last, lambda path: torch.save(checkpoint, path))
        self.unsaved_best = None
        self.saved_at, self.saved_steps = time.monotonic(), pl_module.env_steps


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal with which SLURM announces the end of a job's time, if it is to be requeued."""
    environment = trainer._accelerator_connector.cluster_environment
    if isinstance(environment, SLURMEnvironment) and environment.auto_requeue:
        return environment.requeue_signal
    return None


def _policy_checkpoint(module: Any) -> dict[str, Any]:
    weights = {
        name: value.to("cpu", copy=True) if torch.is_tensor(value) else value
        for name, value in module.state_dict().items()
    }
    return {"state_dict": weights, checkpoints.KEY: module.policy_record()}
