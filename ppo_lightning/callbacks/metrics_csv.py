import csv
import io
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from ppo_lightning.errors import PPOError
from ppo_lightning.storage.tables import as_text, write_table

FIRST_COLUMNS = ["env_steps", "episode/return", "episode/length"]


class MetricsCSV(Checkpoint):
    """Appends one row per rollout. A resumed run first drops rows from after its checkpoint.

    It is a ``Checkpoint`` because Lightning runs those last, when the row is complete.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(FIRST_COLUMNS)
        self.written_steps = 0

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        self.written_steps = pl_module.env_steps
        if trainer.is_global_zero:
            rows = [row for row in self._read() if int(row["env_steps"]) <= pl_module.env_steps]
            self.columns = list(rows[0] if rows else FIRST_COLUMNS)
            write_table(self.path, self.columns, rows)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        self.write_row(trainer, pl_module)

    def write_row(self, trainer: Trainer, pl_module: Any) -> None:
        """The latest rollout's, unless it is there already."""
        if not trainer.is_global_zero or self.written_steps == pl_module.env_steps:
            return
        self.written_steps = pl_module.env_steps
        metrics = dict(pl_module.metrics)
        for key in trainer.callback_metrics.keys() - metrics.keys():  # from calls to self.log
            metrics[key] = float(trainer.callback_metrics[key])
        row = {as_text(key): value for key, value in metrics.items()}
        if new := [key for key in row if key not in self.columns]:
            self.columns += new
            write_table(self.path, self.columns, self._read())
        try:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        except OSError as error:
            raise PPOError(
                f"cannot write {self.path} ({error}); the last checkpoint is untouched"
            ) from error

    def _read(self) -> list[dict[str, str]]:
        text = self.path.read_text(encoding="utf-8-sig") if self.path.exists() else ""
        # A kill can leave half a row after the last line end.
        return list(csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1])))
