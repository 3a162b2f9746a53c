import json
from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import WandbLogger

from ppo_lightning.errors import PPOError
from ppo_lightning.reports.samples import read_lines
from ppo_lightning.storage.files import write_atomically

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

ROLLOUTS_BETWEEN, ROWS = 10, 8


class Samples(Callback):
    """Keeps a few of a language model's responses, in ``samples.jsonl`` and as a W&B table."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        if trainer.is_global_zero and self.path.exists():
            # A kill can leave lines from after the checkpoint.
            kept = b"".join(
                line + b"\n"
                for line, sample in read_lines(self.path)
                if sample is None or sample.env_steps <= pl_module.env_steps
            )
            write_atomically(self.path, lambda partial: partial.write_bytes(kept))

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        steps, data = pl_module.env_steps, pl_module.data
        due = trainer.current_epoch % ROLLOUTS_BETWEEN == 0 or steps >= data.total_steps
        if not (due and trainer.is_global_zero and data.samples()):
            return
        spread = data.samples()[:: max(1, len(data.samples()) // ROWS)]  # not all of one group
        rows = [{"env_steps": steps, **row} for row in spread[:ROWS]]
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.writelines(f"{json.dumps(row)}\n" for row in rows)
        except OSError as error:
            raise PPOError(
                f"cannot write {self.path} ({error}); make room, and resume the run"
            ) from error
        for logger in trainer.loggers:
            if isinstance(logger, WandbLogger):
                logger.log_table("samples", list(rows[0]), [list(row.values()) for row in rows])
