"""Lightning's ``WandbLogger``, made so that it never prompts and never stops a run."""

import math
import os
import shlex
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning.errors import first_line, warn
from ppo_lightning.storage import names
from ppo_lightning.storage.files import require_writable
from ppo_lightning.storage.settings import task_name

PATIENCE_SECONDS = 20
# Handing W&B a row takes a millisecond alone, and a fraction of that right after another.
SECONDS_BETWEEN_SENDING = 0.5


class RunWandbLogger(WandbLogger):
    """Logs into the run folder, under one id however often the run is resumed.

    W&B's own environment variables (``WANDB_PROJECT``, ``WANDB_MODE`` and so on) apply.
    """

    def __init__(self, run_dir: Path, config: Mapping[str, Any] | None = None) -> None:
        name, config = os.environ.get("WANDB_NAME", run_dir.resolve().name), dict(config or {})
        config |= {"variant": config.get("variant") or name, "env_id": task_name(config)}
        super().__init__(
            name=name,
            save_dir=run_dir,
            project=os.environ.get("WANDB_PROJECT", "ppo_lightning"),
            config=config,
            allow_val_change=True,
        )
        self.run_dir = run_dir
        self.failed = self.finished = self.borrowed = False
        self.in_config = set(config.get("model", {}).get("init_args", ()))
        #: What to tell the user at the end: the run's address, or how to upload it.
        self.hint: str | None = None
        self.unsent: list[dict[str, Any]] = []
        self.sent_at = -math.inf

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        if self._experiment is None:
            self._experiment = self._start()
        self._send()  # what the caller logs comes after the rows so far
        return self._experiment

    def _start(self) -> Any:
        import wandb

        self.borrowed = wandb.run is not None
        if wandb.run is not None:  # the script has called wandb.init, and will finish its run
            wandb.run.config.update(self._wandb_init["config"], allow_val_change=True)
            return _on_env_steps(wandb.run)
        require_writable(self.run_dir, self.run_dir / names.WANDB)
        id_file = self.run_dir / names.WANDB / "id"
        id_file.parent.mkdir(parents=True, exist_ok=True)
        if not (id_file.exists() and id_file.read_text()):
            id_file.write_text(os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8])
        os.environ.setdefault("WANDB_SILENT", "true")
        settings = wandb.Settings(
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", PATIENCE_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 3 * PATIENCE_SECONDS)),
            console="off",
        )
        arguments: dict[str, Any] = self._wandb_init | {
            "id": id_file.read_text(),
            "settings": settings,
        }
        run = None
        try:
            mode = wandb.setup().settings.mode
            if mode == "disabled":
                return wandb.init(mode="disabled")
            if mode not in ("offline", "dryrun") and wandb.login(prompt=False, verify=False):
                run = wandb.init(**arguments)
                self.hint = run.url
        except wandb.Error as error:
            warn(f"W&B cannot be reached ({first_line(error)}), so this run logs offline.")
            wandb.teardown()  # or the failed attempt keeps the id in use
        if run is None:
            # With "allow" in its record, wandb sync appends this part to the earlier ones.
            arguments.update(mode="offline", resume="allow")
            run = wandb.init(**arguments)
            folder = shlex.quote(str(self.run_dir / names.WANDB))
            self.hint = f"logged offline; upload with: wandb sync {folder}/offline-run-*"
        return _on_env_steps(run)

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        if not self.finished:
            super().log_hyperparams({k: v for k, v in params.items() if k not in self.in_config})

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        if self.failed:
            return
        if self.finished:  # as when trainer.test follows fit
            self._experiment, self.finished = None, False
        self.unsent.append({"env_steps": step, **metrics} if step is not None else {**metrics})
        # Only a rollout's row is sure to be followed by finalize, and only in a run of our own.
        may_wait = "time/elapsed" in metrics and not self.borrowed
        if not may_wait or time.monotonic() - self.sent_at >= SECONDS_BETWEEN_SENDING:
            self._send()

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._send()  # a resume would not repeat these rows
        super().after_save_checkpoint(checkpoint_callback)

    def _send(self) -> None:
        if not self.unsent:
            return
        rows, self.unsent, self.sent_at = self.unsent, [], time.monotonic()
        try:
            for row in rows:
                self.experiment.log(row)
        except Exception as error:
            self.failed = True
            warn(f"Logging to W&B failed ({first_line(error)}). Training and metrics.csv go on.")

    @rank_zero_only
    def finalize(self, status: str) -> None:
        self._send()
        super().finalize(status)
        if self._experiment is not None and not (self.failed or self.finished or self.borrowed):
            run, self.finished = self._experiment, True
            try:
                run.finish(exit_code=int(status == "failed"))
            except Exception as error:
                warn(f"W&B did not finish cleanly ({first_line(error)}).")


def _on_env_steps(run: Any) -> Any:
    run.define_metric("env_steps")
    run.define_metric("*", step_metric="env_steps")
    return run
