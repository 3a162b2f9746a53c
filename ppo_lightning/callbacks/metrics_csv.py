import csv
from pathlib import Path
from typing import TYPE_CHECKING, Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from ppo_lightning.errors import PPOError
from ppo_lightning.storage.tables import as_text, read_table, write_table

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy

FIRST_COLUMNS = ["env_steps", "episode/return", "episode/length"]


class MetricsCSV(Checkpoint):
    """Appends one row per rollout. A resumed run first drops rows from after its checkpoint.

    It is a ``Checkpoint`` because Lightning runs those last, when the row is complete.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(FIRST_COLUMNS)
        self.written_steps = 0
        self.has_begun = False

    def on_train_start(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.written_steps, self.has_begun = pl_module.env_steps, False
        if trainer.is_global_zero and not self._read()[0]:
            write_table(self.path, FIRST_COLUMNS, [])

    def on_train_epoch_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self.write_row(trainer, pl_module)

    def write_row(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        """The latest rollout's, unless it is there already."""
        if not trainer.is_global_zero or self.written_steps == pl_module.env_steps:
            return
        if not self.has_begun:  # not earlier, since a resume may yet be refused
            self._drop_later_rows()
        self.written_steps = pl_module.env_steps
        metrics = dict(pl_module.metrics)
        for key in trainer.callback_metrics.keys() - metrics.keys():  # from calls to self.log
            metrics[key] = float(trainer.callback_metrics[key])
        row = {as_text(key): value for key, value in metrics.items()}
        if new := [key for key in row if key not in self.columns]:
            self.columns += new
            write_table(self.path, self.columns, self._read()[1])
        try:
            with self.path.open("a", newline="", encoding="utf-8") as file:
                csv.DictWriter(file, self.columns).writerow(row)
        except OSError as error:
            raise PPOError(
                f"cannot write {self.path} ({error}); the last checkpoint is untouched. Free some "
                "space, and resume"
            ) from error

    def _drop_later_rows(self) -> None:
        columns, rows = self._read()
        rows = [row for row in rows if float(row["env_steps"] or "inf") <= self.written_steps]
        self.columns, self.has_begun = columns if rows else list(FIRST_COLUMNS), True
        write_table(self.path, self.columns, rows)

    def _read(self) -> tuple[list[str], list[dict[str, Any]]]:
        header, rows = read_table(self.path, "env_steps")
        columns = [as_text(name) for name in header]
        return columns, [dict(zip(columns, row, strict=True)) for row in rows]
