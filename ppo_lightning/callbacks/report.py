from pathlib import Path
from typing import TYPE_CHECKING

from lightning.pytorch import Callback, Trainer

from ppo_lightning.errors import DivergedError, PPOError, warn
from ppo_lightning.reports.page import write_report
from ppo_lightning.reports.runs import read_runs
from ppo_lightning.storage import names

if TYPE_CHECKING:
    from ppo_lightning.algorithms.on_policy import OnPolicy


class Report(Callback):
    """Writes ``report.html`` when training ends or diverges."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def on_fit_end(self, trainer: Trainer, pl_module: "OnPolicy") -> None:
        self._write(trainer, None)

    def on_exception(
        self, trainer: Trainer, pl_module: "OnPolicy", exception: BaseException
    ) -> None:
        if isinstance(exception, DivergedError) and (self.folder / names.CHECKPOINTS).exists():
            self._write(trainer, exception)

    def _write(self, trainer: Trainer, diverged: DivergedError | None) -> None:
        if not trainer.is_global_zero:
            return
        try:
            (run,) = read_runs([self.folder])
            if diverged:
                run.status, run.error = "diverged", str(diverged)
            write_report([run], self.folder / names.REPORT, run.variant)
        except PPOError as error:
            warn(f"The run is saved, but has no report: {error}")
