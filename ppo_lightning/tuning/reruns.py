"""The best of many trials is mostly luck, so the top few and the start run again on fresh seeds."""

from ppo_lightning.studies.jobs import Job
from ppo_lightning.tuning.budget import MAX_TRIALS
from ppo_lightning.tuning.queue import TrialQueue
from ppo_lightning.tuning.trials import START, Trial, best_first

#: A failed rerun may have met a full disk, and the next command tries it anew.
ENDED = ("finished", "diverged")


class Reruns(TrialQueue):
    def begin(self) -> int:
        """Trials that an earlier command reran stay in the comparison."""
        tuning = self.tuning
        chosen = list(dict.fromkeys(rerun.number for rerun in tuning.reruns))
        for trial in self._leaders() if self.budget.left > 0 else ():
            more = list(dict.fromkeys([START, *chosen, trial.number]))
            if chosen and self._seconds_for(more) > self.budget.left:
                break
            chosen = more
        tuning.reruns += self._missing(chosen)
        self.save()
        # Seed by seed, so that a search that is cut short has something on each of them.
        seeds = self._seeds()
        left = [each for each in tuning.reruns if each.status not in ENDED and each.seed in seeds]
        self.waiting = sorted(left, key=lambda rerun: seeds.index(rerun.seed))
        self.total, self.done = len(left), 0
        return self.total

    def _leaders(self) -> list[Trial]:
        """The top trials that differ from the start and from each other."""
        tuning, leaders = self.tuning, []
        seen = [tuning.values(tuning.trials[START])]
        for trial in best_first(tuning.trials, tuning.goal):
            if (values := tuning.values(trial)) not in seen:
                seen.append(values)
                leaders.append(trial)
        return leaders[: self.budget.limits.top]

    def _seeds(self) -> list[int]:
        """No trial has had them."""
        return [self.tuning.seed(MAX_TRIALS + place) for place in range(self.budget.limits.seeds)]

    def _missing(self, numbers: list[int]) -> list[Trial]:
        known = {(rerun.number, rerun.seed) for rerun in self.tuning.reruns}
        return [
            Trial(number, self.tuning.trials[number].point, seed)
            for number in numbers
            for seed in self._seeds()
            if (number, seed) not in known
        ]

    def _seconds_for(self, numbers: list[int]) -> float:
        unended = [rerun for rerun in self.tuning.reruns if rerun.status not in ENDED]
        left = [*unended, *self._missing(numbers)]
        return self.budget.seconds_for(self.tuning.trials[rerun.number] for rerun in left)

    def take(self) -> tuple[Job, str] | None:
        if not self.waiting or self.budget.left <= 0:
            return None
        rerun = self.waiting.pop(0)
        return self.job_for(rerun), f"Rerunning {rerun.name} on seed {rerun.seed}."

    def should_stop(self, job: Job) -> bool:
        self.keep_time()
        return self.budget.left <= 0

    def conclude(self, job: Job, outcome: str) -> str:
        rerun, run = self.ended(job)
        rerun.status = run.status
        self.save()
        self.done += 1
        place = f"[rerun {self.done}/{self.total}, {self.clock()}]"
        return f"{place} {rerun.name}, seed {rerun.seed}: {self.outcome(rerun)}"
