"""The run folder, for the command line and for a plain ``Trainer`` alike."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import filelock
import yaml
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ProgressBar

from ppo_lightning.callbacks.evaluation import PeriodicEvaluation
from ppo_lightning.callbacks.health import HealthChecks
from ppo_lightning.callbacks.metrics_csv import MetricsCSV
from ppo_lightning.callbacks.progress import Progress
from ppo_lightning.callbacks.report import Report
from ppo_lightning.callbacks.samples import Samples
from ppo_lightning.callbacks.saving import RunCheckpoints
from ppo_lightning.callbacks.wandb_logger import RunWandbLogger
from ppo_lightning.errors import SettingError
from ppo_lightning.storage import names
from ppo_lightning.storage.files import write_text


def run_folder(
    path: str | os.PathLike[str],
    *,
    resume: bool = False,
    callbacks: Sequence[Callback] = (),
    logger: Any = True,
    enable_progress_bar: bool = True,
    checkpoint_seconds: float = 60.0,
    eval_every: int | None = None,
    eval_episodes: int = 10,
    report: bool = True,
    config: str | None = None,
) -> dict[str, Any]:
    """Trainer arguments that write a run folder: ``Trainer(**run_folder("runs/first"))``.

    Args:
        path: The folder. One that holds a run is refused, unless ``resume`` is set.
        resume: Continue the run in the folder. Also pass ``fit`` its ``checkpoints/last.ckpt``.
        callbacks: More callbacks.
        logger: True for W&B, False for none, or loggers of your own. ``metrics.csv`` is written
            whatever this is.
        enable_progress_bar: Show progress in environment steps.
        checkpoint_seconds: Seconds between saves of ``last.ckpt``.
        eval_every: Environment steps between evaluations, which then pick ``best.ckpt``.
        eval_episodes: Episodes in each evaluation, and in ``trainer.validate`` and ``test``.
        report: Write ``report.html`` at the end.
        config: The text for ``config.yaml``. By default, a description of the agent and the data.
    """
    folder = Path(path).expanduser()
    if not resume:
        require_unused(folder)
    own: list[Callback] = [
        RunFiles(folder, config),
        HealthChecks(),
        Samples(folder / names.SAMPLES),
    ]
    if report:
        own.append(Report(folder))
    if eval_every is not None or not any(isinstance(c, PeriodicEvaluation) for c in callbacks):
        own.insert(0, PeriodicEvaluation(eval_every, eval_episodes))
    if enable_progress_bar and not any(isinstance(callback, ProgressBar) for callback in callbacks):
        own.append(Progress())
    saving = RunCheckpoints(folder / names.CHECKPOINTS, checkpoint_seconds, config)
    if logger is True:
        logger = RunWandbLogger(folder, yaml.safe_load(config or "{}"))
    return {
        "callbacks": [*own, *callbacks, saving, MetricsCSV(folder / names.METRICS)],
        "logger": logger,
        "enable_progress_bar": enable_progress_bar,
        "default_root_dir": folder,
    }


def require_unused(folder: Path) -> None:
    files = (folder / names.CONFIG, folder / names.METRICS, names.last_checkpoint(folder))
    if any(path.exists() for path in files):
        raise SettingError(
            f"{folder} already holds a run. Continue it with --run_dir {shlex.quote(str(folder))} "
            "--resume=auto, or choose another folder"
        )


class RunFiles(Callback):
    """Claims the folder for this process, and writes ``config.yaml``."""

    def __init__(self, folder: Path, config: str | None) -> None:
        self.folder = folder
        self.config = config
        self.lock: filelock.BaseFileLock | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        if trainer.ckpt_path is None and names.last_checkpoint(self.folder).exists():
            raise SettingError(
                f"{self.folder} holds a run; pass its checkpoints/last.ckpt as ckpt_path"
            )
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.folder / names.LOCK)
        try:
            # The wait lets the workers of a run that was just killed let go of it.
            self.lock.acquire(timeout=3)
        except filelock.Timeout:
            raise SettingError(f"another process is training in {self.folder}") from None
        text = self.config
        if text is None:
            record = {key: pl_module.policy_record()[key] for key in ("agent", "data")}
            text = (
                f"# Made in Python: a description, not a config for fit.\n{yaml.safe_dump(record)}"
            )
        write_text(self.folder / names.CONFIG, text)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.lock is not None:
            self.lock.release()
            self.lock = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
