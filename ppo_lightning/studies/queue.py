"""What the runner asks: which job is next, and whether one that runs should go on."""

from collections.abc import Sequence
from typing import Protocol

from ppo_lightning.studies.jobs import Job


class JobQueue(Protocol):
    def begin(self) -> int | None:
        """Its turn has come. Returns how many jobs it will give, if that is known."""

    def take(self) -> tuple[Job, str] | None:
        """The next job, and a line that announces it."""

    def should_stop(self, job: Job) -> bool:
        """Asked of each running job, several times a second."""

    def conclude(self, job: Job, outcome: str) -> str:
        """The job has ended, and its record says how. Returns the line to show."""


class JobList:
    """Jobs that are known beforehand, and all run to their end."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.total, self.ended = len(jobs), 0
        self.waiting = iter(jobs)

    def begin(self) -> int:
        return self.total

    def take(self) -> tuple[Job, str] | None:
        job = next(self.waiting, None)
        return (job, f"Started {job}.") if job else None

    def should_stop(self, job: Job) -> bool:
        return False

    def conclude(self, job: Job, outcome: str) -> str:
        self.ended += 1
        return f"[{self.ended}/{self.total}] {job}: {outcome}"
