"""The run folder, for the command line and for a plain ``Trainer`` alike."""

import os
import shlex
import shutil
import time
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
from ppo_lightning.errors import SettingError, warn
from ppo_lightning.storage import names
from ppo_lightning.storage.files import require_writable, write_text
from ppo_lightning.storage.settings import changes
from ppo_lightning.storage.tables import read_table
from ppo_lightning.storage.yaml_text import dump_yaml, parse_yaml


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
        logger = RunWandbLogger(folder, parse_yaml(config or "{}"))
    return {
        "callbacks": [*own, *callbacks, saving, MetricsCSV(folder / names.METRICS)],
        "logger": logger,
        "enable_progress_bar": enable_progress_bar,
        "default_root_dir": folder,
    }


def require_unused(folder: Path) -> None:
    if (folder / names.CONFIG).exists() or (folder / names.METRICS).exists() or _saved(folder):
        raise SettingError(
            f"{folder} already holds a run. Continue it with --run_dir {shlex.quote(str(folder))} "
            "--resume=auto, or choose another folder"
        )


def require_nothing_to_lose(folder: Path) -> None:
    """Before a run starts over in a folder. One that was killed before its first save may."""
    if _holds_progress(folder):
        raise SettingError(
            f"{folder} holds a run, which starting anew would destroy. To continue it, pass its "
            f"{names.CHECKPOINTS}/{names.LAST} as ckpt_path; if that file was renamed or moved, "
            "put it back. Or choose another folder"
        )


def _saved(folder: Path) -> list[Path]:
    return sorted((folder / names.CHECKPOINTS).glob("[!.]*"))


def _holds_progress(folder: Path) -> bool:
    return bool(_saved(folder)) or len(read_table(folder / names.METRICS, "env_steps")[1]) > 1


def _keep_copy(folder: Path) -> None:
    kept = folder / names.REPLACED / time.strftime("%Y%m%d-%H%M%S")
    others = shutil.ignore_patterns(names.REPLACED, names.WANDB, names.LOCK)
    shutil.copytree(folder, kept, ignore=others, dirs_exist_ok=True)
    warn(f"The checkpoint is not one of {folder}'s, so the run that was there is kept in {kept}.")


def _means_the_same(path: Path, text: str) -> bool:
    try:
        there, wanted = parse_yaml(path.read_bytes()), parse_yaml(text)
    except (OSError, yaml.YAMLError):
        return False
    return not (changes(there, wanted) or changes(wanted, there))


class RunFiles(Callback):
    """Claims the folder for this process, and writes ``config.yaml``."""

    def __init__(self, folder: Path, config: str | None) -> None:
        self.folder = folder
        self.config = config
        self.lock: filelock.BaseFileLock | None = None

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        if trainer.ckpt_path is None:
            require_nothing_to_lose(self.folder)
        require_writable(self.folder, self.folder / names.CHECKPOINTS)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.lock = filelock.FileLock(self.folder / names.LOCK)
        try:
            # The wait lets the workers of a run that was just killed let go of it.
            self.lock.acquire(timeout=3)
        except filelock.Timeout:
            raise SettingError(f"another process is training in {self.folder}") from None
        read_table(self.folder / names.METRICS, "env_steps")  # refused before anything is written
        own = trainer.ckpt_path and names.is_checkpoint_of(self.folder, Path(trainer.ckpt_path))
        if not own and _holds_progress(self.folder):
            _keep_copy(self.folder)
        text = self.config
        if text is None:
            record = {key: pl_module.policy_record()[key] for key in ("agent", "data")}
            text = f"# Made in Python: a description, not a config for fit.\n{dump_yaml(record)}"
        if not _means_the_same(self.folder / names.CONFIG, text):  # the user's comments stay
            write_text(self.folder / names.CONFIG, text)

    def on_fit_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.lock is not None:
            self.lock.release()
            self.lock = None

    def on_exception(self, trainer: Trainer, pl_module: Any, exception: BaseException) -> None:
        self.on_fit_end(trainer, pl_module)
