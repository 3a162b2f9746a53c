import csv
import io
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import Checkpoint

from ppo_lightning.checkpoints import write_atomically
from ppo_lightning.errors import PPOError

FIRST_COLUMNS = ["env_steps", "episode/return", "episode/length"]


class MetricsCSV(Checkpoint):
    """Appends one row per rollout. A resumed run first drops rows from after its checkpoint.

    It is a ``Checkpoint`` because Lightning runs those last, when the row is complete.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.columns = list(FIRST_COLUMNS)

    def on_train_start(self, trainer: Trainer, pl_module: Any) -> None:
        if trainer.is_global_zero:
            rows = [row for row in self._read() if int(row["env_steps"]) <= pl_module.env_steps]
            self.columns = list(rows[0] if rows else FIRST_COLUMNS)
            self._rewrite(rows)

    def on_train_epoch_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not trainer.is_global_zero:
            return
        metrics = dict(pl_module.metrics)
        for key in trainer.callback_metrics.keys() - metrics.keys():  # from calls to self.log
            metrics[key] = float(trainer.callback_metrics[key])
        row = {_as_text(key): value for key, value in metrics.items()}
        if new := [key for key in row if key not in self.columns]:
            self.columns += new
            self._rewrite(self._read())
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

    def _rewrite(self, rows: Iterable[Mapping[str, str]]) -> None:
        def write(path: Path) -> None:
            with path.open("w", newline="", encoding="utf-8") as file:
                writer = csv.DictWriter(file, self.columns)
                writer.writeheader()
                writer.writerows(rows)

        write_atomically(self.path, write)


def _as_text(name: str) -> str:
    """A spreadsheet would run a cell that starts with one of these as a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name
