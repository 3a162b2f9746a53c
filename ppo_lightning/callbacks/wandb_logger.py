"""Lightning's ``WandbLogger``, made so that it never prompts, stops a run or loses a row."""

import math
import os
import shlex
import time
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
from lightning.fabric.loggers.logger import rank_zero_experiment
from lightning.pytorch.loggers import WandbLogger
from lightning.pytorch.utilities import rank_zero_only

from ppo_lightning.errors import first_line, warn
from ppo_lightning.storage import names, secrets, wandb_records
from ppo_lightning.storage.claim import Claim
from ppo_lightning.storage.files import require_writable
from ppo_lightning.storage.keeping import WANDB_ID
from ppo_lightning.storage.settings import task_name
from ppo_lightning.storage.tables import read_table

PATIENCE_SECONDS = 20
# Handing W&B a row takes a millisecond alone, and a fraction of that right after another.
SECONDS_BETWEEN_SENDING = 0.5
#: A rollout's row has this key, and what else is logged has not.
OF_A_ROLLOUT = "time/elapsed"


class RunWandbLogger(WandbLogger):
    """Logs into the run folder, under one id however often the run is resumed.

    W&B gets each row of ``metrics.csv`` once: what it missed is sent again, and what it has is not.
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
        self.new_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:8]
        self.failed = self.finished = self.borrowed = False
        self.in_config = set(config.get("model", {}).get("init_args", ()))
        #: What to tell the user at the end: the run's address, or how to upload it.
        self.hint: str | None = None
        self.unsent: list[dict[str, Any]] = []
        self.sent_at = -math.inf
        #: The steps of the latest rollout, and of the latest that W&B had when it was opened.
        self.env_steps, self.received = 0, -1
        self.claim: Claim | None = None
        #: A run whose service has ended, which stays ``wandb.run``.
        self.lost: Any = None

    @property
    def version(self) -> str:
        if self._experiment is not None:
            return str(self._experiment.id)
        return self._stored_id() or self.new_id

    @property
    @rank_zero_experiment
    def experiment(self) -> Any:
        # Lightning asks before any callback can refuse the run, and a refused run opens nothing.
        return OnFirstUse(self._opened) if self._experiment is None else self._opened()

    def begin(self, env_steps: int, claim: Claim) -> None:
        """Open W&B for a fit from ``env_steps``, and hold the folder until it is closed."""
        claim.take()
        self.claim, self.env_steps = claim, env_steps
        if self.finished:
            self._experiment, self.finished = None, False
        self._catch_up()

    def _opened(self) -> Any:
        if self._experiment is None:
            with secrets.hidden_from_command_line():
                self._experiment = self._start()
        self._send()  # what the caller logs comes after the rows so far
        return self._experiment

    def _stored_id(self) -> str:
        path = self.run_dir / WANDB_ID
        return path.read_text().strip() if path.exists() else ""

    def _start(self) -> Any:
        import wandb

        self.borrowed = wandb.run is not None and wandb.run is not self.lost
        if wandb.run and self.borrowed:  # the script has called wandb.init, and will finish its run
            wandb.run.config.update(self._wandb_init["config"], allow_val_change=True)
            return _on_env_steps(wandb.run)
        require_writable(self.run_dir, self.run_dir / names.WANDB)
        (self.run_dir / names.WANDB).mkdir(parents=True, exist_ok=True)
        if not self._stored_id():
            (self.run_dir / WANDB_ID).write_text(self.new_id)
        os.environ.setdefault("WANDB_SILENT", "true")
        settings = wandb.Settings(
            init_timeout=float(os.environ.get("WANDB_INIT_TIMEOUT", PATIENCE_SECONDS)),
            finish_timeout=float(os.environ.get("WANDB_FINISH_TIMEOUT", 3 * PATIENCE_SECONDS)),
            console="off",
        )
        arguments: dict[str, Any] = self._wandb_init | {"id": self.version, "settings": settings}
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
            # With "allow" in its record, wandb sync appends this segment to the earlier ones.
            arguments.update(mode="offline", resume="allow")
            run = wandb.init(**arguments)
            folder = shlex.quote(str(self.run_dir / names.WANDB))
            self.hint = f"logged offline; upload with: wandb sync {folder}/offline-run-*"
        return _on_env_steps(run)

    def _catch_up(self) -> None:
        """Open W&B, and send the rows so far that it lacks."""
        segments = sorted((self.run_dir / names.WANDB).glob(f"*run-*/run-{self.version}.wandb"))
        is_new, run = not self._stored_id(), self._opened()
        # With an old id and no segments, they were uploaded and then deleted.
        if self.borrowed or run.disabled or not (is_new or segments or run.resumed):
            return
        try:
            self.received = _received(run, segments)
        except Exception as error:
            warn(f"Which rows W&B has is unknown ({first_line(error)}), so none is sent again.")
            return
        header, rows = read_table(self.run_dir / names.METRICS, "env_steps")
        for cells in rows:
            steps = int(float(cells[header.index("env_steps")] or 0))
            if self.received < steps <= self.env_steps:
                row = {key: float(cell) for key, cell in zip(header, cells, strict=True) if cell}
                self.unsent.append(row | {"env_steps": steps})
        self._send()

    @rank_zero_only
    def log_hyperparams(self, params: Any) -> None:
        if not self.finished:
            new = {key: value for key, value in params.items() if key not in self.in_config}
            super().log_hyperparams(secrets.for_loggers(new))

    @rank_zero_only
    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        is_rollout = OF_A_ROLLOUT in metrics
        if is_rollout and step is not None:
            self.env_steps = step
        # After a kill, the resume makes rows again that W&B has.
        is_repeat = step is not None and (
            step <= self.received if is_rollout else step < self.received
        )
        if self.failed or is_repeat:
            return
        if self.finished:  # as when trainer.test follows fit
            self._experiment, self.finished = None, False
        self.unsent.append({"env_steps": step, **metrics} if step is not None else {**metrics})
        # Only a rollout's row is sure to be followed by finalize, and only in a run of our own.
        may_wait = is_rollout and not self.borrowed
        if not may_wait or time.monotonic() - self.sent_at >= SECONDS_BETWEEN_SENDING:
            self._send()

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._send()
        super().after_save_checkpoint(checkpoint_callback)

    def _send(self) -> None:
        if not self.unsent:
            return
        rows, self.unsent, self.sent_at = self.unsent, [], time.monotonic()
        try:
            for row in rows:
                self._opened().log(row)
        except Exception as error:
            self.failed = True
            warn(f"Logging to W&B failed ({first_line(error)}). It gets the other rows at the end.")

    @rank_zero_only
    def finalize(self, status: str) -> None:
        try:
            self._send()
            super().finalize(status)
            if self._experiment is not None and not (self.finished or self.borrowed):
                self._finish(exit_code=int(status == "failed"))
        finally:
            claim, self.claim, self.received = self.claim, None, -1
            if claim is not None:
                claim.release()

    def _finish(self, exit_code: int) -> None:
        """A scheduler's SIGTERM also ends W&B's service. A new one then takes the rest."""
        self.finished = True
        if _close(self._experiment, exit_code) and not self.failed:
            return
        self.lost, self._experiment, self.failed = self._experiment, None, False
        try:
            self._catch_up()
            if _close(self._experiment, exit_code) and not self.failed:
                return
        except Exception:
            self.failed = True
        warn("W&B did not finish cleanly. A resume of this run sends the rows that it lacks.")


class OnFirstUse:
    """Stands for W&B's run, and opens it when anything is asked of it."""

    def __init__(self, opened: Callable[[], Any]) -> None:
        self._opened = opened

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opened(), name)


def _close(run: Any, exit_code: int) -> bool:
    """Whether that went well. If not, the service is let go, and has written all that it will."""
    import wandb

    try:
        run.finish(exit_code=exit_code)
    except Exception:
        with suppress(Exception, SystemExit):
            wandb.teardown()  # or it fails again at exit, with a traceback
        with suppress(psutil.Error):
            services = [each for each in psutil.Process().children() if each.name() == "wandb-core"]
            psutil.wait_procs(services, PATIENCE_SECONDS)
        return False
    return True


def _received(run: Any, segments: list[Path]) -> int:
    if not run.resumed:
        return _latest_rollout(segments)
    # The server knows best: an online segment's file also has the rows that it had yet to upload.
    offline = [segment for segment in segments if segment.parent.name.startswith("offline")]
    return max(int(run.summary.get("env_steps", 0)), _latest_rollout(offline))


def _latest_rollout(segments: list[Path]) -> int:
    """Each segment holds only rows beyond those of the earlier ones."""
    for segment in sorted(
        segments, key=lambda path: path.parent.name.partition("run-")[2], reverse=True
    ):
        if steps := [
            row["env_steps"] for row in wandb_records.rows(segment) if OF_A_ROLLOUT in row
        ]:
            return int(max(steps))
    return 0


def _on_env_steps(run: Any) -> Any:
    run.define_metric("env_steps")
    run.define_metric("*", step_metric="env_steps")
    return run
