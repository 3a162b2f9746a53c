"""What trials and reruns have in common: each is a study's job, whose result the record keeps."""

import time
from collections.abc import Callable, Mapping
from typing import Any

from ppo_lightning.errors import SettingError
from ppo_lightning.reports.identity import changed_sources
from ppo_lightning.reports.runs import Run, latest, read_job
from ppo_lightning.reports.summary import number
from ppo_lightning.storage import names
from ppo_lightning.studies.claims import require_idle
from ppo_lightning.studies.jobs import Job
from ppo_lightning.studies.setups import Setup
from ppo_lightning.studies.user_code import fingerprints
from ppo_lightning.tuning.budget import Budget
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.trials import START, Trial

#: Checks the starting config with these values, as ``fit`` would, and gives it this name.
Check = Callable[[str, Mapping[str, Any]], Setup]
#: A kill loses at most this much of the clock.
SAVE_SECONDS = 5
REMEDY = "put it back to go on, or choose another --run_dir"


def setup_of(trial: Trial, tuning: Tuning, check: Check) -> Setup:
    return check(trial.name, {} if trial.number == START else tuning.values(trial))


class TrialQueue:
    def __init__(self, tuning: Tuning, budget: Budget, check: Check) -> None:
        self.tuning, self.budget, self.check = tuning, budget, check
        self.running: dict[str, Trial] = {}  #: by the job's name
        self._began: dict[str, float] = {}

    def job_for(self, trial: Trial) -> Job:
        setup = setup_of(trial, self.tuning, self.check)
        self._require_unedited(setup)
        job = Job(setup, trial.seed, self.tuning.folder)
        require_idle(job)
        if job.change():  # left by a search that began again, or made from an edited file
            job.set_aside()
        if job.status == "pending":
            self._began[str(job)] = time.monotonic()
        trial.status, trial.error = "interrupted", ""  # which stays true if the search is killed
        trial.folder = job.folder.relative_to(self.tuning.folder).as_posix()
        self.running[str(job)] = trial
        self.save()
        return job

    def _require_unedited(self, setup: Setup) -> None:
        start = self.tuning.start
        code = fingerprints(setup.settings).items()
        edited = [name for name, now in code if start.code.get(name, now) != now]
        for name in changed_sources(start.sources, setup.sources):
            if not any(other.startswith(f"{name} of ") for other in start.sources):  # or searched
                edited.append(name)
        if edited:
            raise SettingError(f"{edited[0]} changed while the search ran; {REMEDY}")

    def ended(self, job: Job) -> tuple[Trial, Run]:
        """Takes over the job's result. Its status is the caller's to take."""
        trial, run = self.running.pop(str(job)), read_job(job.folder)
        assert run is not None
        if change := job.change():  # the run knows which files it really read
            raise SettingError(f"{change}; {REMEDY}")
        trial.error, trial.final = run.error, self.tuning.goal.final(run.metrics)
        trial.seconds = latest(run.metrics, "time/elapsed") or 0
        if str(job) in self._began:
            took = time.monotonic() - self._began.pop(str(job))
            trial.overhead = round(max(0, took - trial.seconds), 2)
        return trial, run

    def keep_time(self) -> None:
        if self.budget.spent - self.tuning.seconds > SAVE_SECONDS:
            self.save()

    def save(self) -> None:
        self.tuning.seconds = self.budget.spent
        self.tuning.save()

    def outcome(self, trial: Trial) -> str:
        goal, parts = self.tuning.goal, [trial.status]
        if trial.error:
            log = self.tuning.folder / trial.folder / names.JOB_LOG
            return f"{trial.status} ({trial.error}); see {log}"
        if goal.key in trial.final:
            parts.append(f"{goal.key} {number(trial.final[goal.key])}")
            parts += ["beyond a limit"] if goal.excess(trial.final) else []
        return ", ".join(parts)

    def clock(self) -> str:
        minutes = self.budget.limits.minutes
        return f"{self.budget.spent / 60:.1f}{f' of {minutes:g}' if minutes else ''} min"
