"""``last.ckpt`` and ``best.ckpt``, and stopping cleanly when a signal asks."""

import math
import signal
import threading
import time
from pathlib import Path
from typing import Any

import lightning
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment

from ppo_lightning.callbacks.evaluation import periodic_evaluations
from ppo_lightning.callbacks.metrics_csv import MetricsCSV
from ppo_lightning.errors import SettingError, require_range, warn
from ppo_lightning.runtime import private, processes, signals, slurm
from ppo_lightning.storage import checkpoints, names
from ppo_lightning.storage.descriptions import describe_all
from ppo_lightning.storage.files import write_atomically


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
        # As a ModelCheckpoint has them, for loggers that upload and for ckpt_path="best".
        self.best_model_path = str(folder / names.BEST)
        self.last_model_path = str(folder / names.LAST)
        self.current_score: float | None = None
        self.save_top_k = 1
        self._received = 0
        self._handlers: dict[int, Any] = {}

    @property
    def best_model_score(self) -> float | None:
        return self.best_return if math.isfinite(self.best_return) else None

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
        key = "eval/return" if periodic_evaluations(trainer) else pl_module.data.score_key
        if key != self.best_key or not (self.folder / names.BEST).exists():
            self.best_key, self.best_return = key, -math.inf
        if threading.current_thread() is threading.main_thread():
            # Lightning's own handlers save in mid-update, or not at all, and can hang DDP.
            wanted = [signal.SIGTERM, signal.SIGINT, *filter(None, [requeue_signal(trainer)])]
            self._handlers = {number: signals.handle(number, self._on_signal) for number in wanted}
        if trainer.received_sigterm:  # it came while Lightning's handler was still in place
            private.clear_sigterm(trainer)
            self._received = signal.SIGTERM

    def _on_signal(self, number: int, frame: Any) -> None:
        if self._received == number == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number

    def on_validation_batch_end(self, trainer: Trainer, pl_module: Any, *_: Any, **__: Any) -> None:
        """Now, while the weights that were evaluated are in place: they may be an average."""
        if trainer.state.fn == "fit" and self.best_key == "eval/return":
            self._keep_if_best(pl_module)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._keep_if_best(pl_module)
        due = time.monotonic() - self.saved_at >= self.seconds
        dues, received = zip(*processes.gather((due, int(self._received))), strict=True)
        if any(received) and pl_module.env_steps < pl_module.data.total_steps:
            self.stopped_by = max(received)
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
            if self.stopped_by == requeue_signal(trainer) and trainer.is_global_zero:
                slurm.requeue()
            raise SystemExit(128 + self.stopped_by)

    def _keep_if_best(self, pl_module: Any) -> None:
        self.current_score = pl_module.metrics.get(self.best_key)
        if self.current_score is not None and self.current_score > self.best_return:
            self.best_return = self.current_score
            self.unsaved_best = _policy_checkpoint(pl_module)

    def _save(self, trainer: Trainer, pl_module: Any) -> None:
        for callback in trainer.checkpoint_callbacks:
            if isinstance(callback, MetricsCSV):  # or a kill could lose the checkpoint's own row
                callback.write_row(trainer, pl_module)
        if self.best_return == -math.inf:  # nothing to go by yet, so the latest is the best
            self.unsaved_best = _policy_checkpoint(pl_module)
        # Neither order is safe from every kill, but a best.ckpt alone would look like a lost run.
        if Path(self.last_model_path).exists():
            self._save_best(trainer)
        usual, trainer.strategy.checkpoint_io = trainer.strategy.checkpoint_io, AtomicCheckpointIO()
        try:
            trainer.save_checkpoint(self.last_model_path, weights_only=False)
        finally:
            trainer.strategy.checkpoint_io = usual
        self._save_best(trainer)
        if trainer.is_global_zero:
            for logger in trainer.loggers:
                logger.after_save_checkpoint(self)  # type: ignore[arg-type]
        self.saved_at, self.saved_steps = time.monotonic(), pl_module.env_steps

    def _save_best(self, trainer: Trainer) -> None:
        if self.unsaved_best is not None and trainer.is_global_zero:
            best = self.unsaved_best | {"config": self.config}
            AtomicCheckpointIO().save_checkpoint(best, self.best_model_path)
        self.unsaved_best = None


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning's own goes through a temporary file that may lie on another file system."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        def write(partial: Path) -> None:
            torch.save(checkpoint, partial)
            if classes := torch.serialization.get_unsafe_globals_in_checkpoint(partial):
                problem = (
                    f"the checkpoint holds {', '.join(sorted(classes))}, which load_policy and the "
                    "commands do not read; save only tensors, numbers, strings, lists and dicts"
                )
                if checkpoint.get("config"):  # a script can still resume, with weights_only=False
                    raise SettingError(problem)
                warn(f"{problem[0].upper()}{problem[1:]}.")

        write_atomically(Path(path), write)


def requeue_signal(trainer: Trainer) -> int | None:
    """The signal with which SLURM announces the end of a job's time, if it is to be requeued."""
    environment = private.cluster_environment(trainer)
    if isinstance(environment, SLURMEnvironment):
        return environment.requeue_signal if environment.auto_requeue else None
    return slurm.warning_signal()


def _policy_checkpoint(module: Any) -> dict[str, Any]:
    weights = {
        name: value.to("cpu", copy=True) if torch.is_tensor(value) else value
        for name, value in module.state_dict().items()
    }
    return {
        "pytorch-lightning_version": lightning.__version__,
        "state_dict": weights,
        module.CHECKPOINT_HYPER_PARAMS_KEY: describe_all(module.hparams),
        checkpoints.KEY: module.policy_record(),
    }
