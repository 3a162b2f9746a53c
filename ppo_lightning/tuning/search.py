"""The trials: the starting config first, and then what the sampler proposes."""

import time

from ppo_lightning.errors import PPOError, SettingError, first_line
from ppo_lightning.reports.runs import Metrics, Run, read_metrics
from ppo_lightning.reports.summary import number
from ppo_lightning.storage.secrets import hide
from ppo_lightning.studies.jobs import Job
from ppo_lightning.tuning import pruning, sampling
from ppo_lightning.tuning.budget import MAX_TRIALS, Budget
from ppo_lightning.tuning.queue import Check, TrialQueue, setup_of
from ppo_lightning.tuning.ranges import as_typed
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.settings import by_name, short_names
from ppo_lightning.tuning.trials import START, Trial, best_first

#: In a row. By then the cause is unlikely to be a trial's own values.
MOST_FAILURES, MOST_REFUSALS = 5, 30
#: Reading the metrics of running trials takes at most this share of a core.
WATCHING_SHARE = 0.02


class Search(TrialQueue):
    def __init__(self, tuning: Tuning, budget: Budget, check: Check, prunes: bool) -> None:
        super().__init__(tuning, budget, check)
        self.prunes = prunes
        if not tuning.trials:
            tuning.trials.append(Trial(START, _start_point(tuning), tuning.seed(START)))
        self.waiting = [trial for trial in tuning.trials if not trial.is_settled]
        self.behind: set[int] = set()
        self.failures = 0
        self.next_look: dict[int, float] = {}

    @property
    def count(self) -> int:
        return sum(trial.status != "refused" for trial in self.tuning.trials)

    def begin(self) -> int | None:
        limits = self.budget.limits
        if limits.trials is None or limits.minutes is not None:
            return None
        return max(0, limits.trials - self.count) + len(self.waiting)

    def take(self) -> tuple[Job, str] | None:
        if self.waiting and self.budget.left_for_trials > 0:
            trial = self.waiting.pop(0)
            verb = "Started" if trial.status == "pending" else "Continuing"
            return self.job_for(trial), f"{verb} {self._described(trial)}"
        has_room = self.count < (self.budget.limits.trials or MAX_TRIALS)
        if has_room and len(self.tuning.trials) < MAX_TRIALS and self.budget.has_time_for_a_trial():
            return self._new()
        return None

    def _new(self) -> tuple[Job, str]:
        tuning, lines = self.tuning, []
        for _ in range(MOST_REFUSALS):
            seed = tuning.seed(len(tuning.trials))
            point = sampling.propose(tuning.space, tuning.trials, tuning.goal, seed)
            trial = Trial(len(tuning.trials), point, seed)
            tuning.trials.append(trial)
            try:
                setup_of(trial, tuning, self.check)
            except Exception as error:  # the user's constructors may raise anything
                reason = str(error) if isinstance(error, PPOError) else first_line(error)
                trial.status, trial.error = "refused", hide(reason)
                lines.append(f"Skipped {trial.name}: {trial.error}")
            else:
                lines.append(f"Started {self._described(trial)}")
                return self.job_for(trial), "\n".join(lines)
        raise SettingError(
            f"{MOST_REFUSALS} trials in a row were refused, the last because {trial.error}. Narrow "
            "a range, or pin that setting with --fix"
        )

    def _described(self, trial: Trial) -> str:
        labels, values = short_names(self.tuning.space), self.tuning.values(trial)
        settings = " ".join(f"{labels[name]}={as_typed(value)}" for name, value in values.items())
        return f"{'the starting config' if trial.number == START else trial.name}: {settings}"

    def should_stop(self, job: Job) -> bool:
        self.keep_time()
        trial, now = self.running[str(job)], time.monotonic()
        # Reruns need the start, so only the end of all the time stops it.
        if (self.budget.left if trial.number == START else self.budget.left_for_trials) <= 0:
            return True
        if not self.prunes or now < self.next_look.get(trial.number, 0):
            return False
        known = len(trial.stages)
        self._note_stages(trial, read_metrics(job.folder))
        self.next_look[trial.number] = now + (time.monotonic() - now) / WATCHING_SHARE
        has_advanced = len(trial.stages) > known
        if has_advanced and pruning.is_behind(trial, self.tuning.trials, self.tuning.goal):
            self.behind.add(trial.number)
        return trial.number in self.behind

    def _note_stages(self, trial: Trial, metrics: Metrics) -> None:
        tuning = self.tuning
        found = [tuning.goal.at(metrics, share * tuning.total_steps) for share in pruning.STAGES]
        trial.stages = [figures for figures in found if figures is not None]

    def conclude(self, job: Job, outcome: str) -> str:
        trial, run = self.ended(job)
        if trial.number == START:
            self._require_usable(run, outcome)
        if run.status == "interrupted" and trial.number in self.behind:
            job.record("pruned")
        else:
            self._note_stages(trial, run.metrics)
        trial.status = job.status
        self.save()
        self.failures = self.failures + 1 if trial.status == "failed" else 0
        if self.failures >= MOST_FAILURES:
            raise PPOError(f"{MOST_FAILURES} trials in a row failed. The last {outcome}")
        return self._progress(trial, run)

    def _require_usable(self, run: Run, outcome: str) -> None:
        """The start stays unsettled, so the folder can be used again once this is put right."""
        goal = self.tuning.goal
        if run.status == "failed":
            raise PPOError(f"the starting config {outcome}")
        if run.status == "finished" and goal.is_users and run.final_return is not None:
            goal.metric.require_in([run])
        if run.status == "finished" and run.measure.is_constant and not goal.is_users:
            raise SettingError(
                "the return shows no skill, since one policy plays every side of a game with a "
                "constant sum, so trials cannot be compared; add --data.opponents=SelfPlay"
            )

    def _progress(self, trial: Trial, run: Run) -> str:
        tuning, limit = self.tuning, self.budget.limits.trials
        done = sum(each.is_settled and each.status != "refused" for each in tuning.trials)
        line = f"[{done}{f'/{limit}' if limit else ''}, {self.clock()}] {trial.name}: "
        line += self.outcome(trial)
        if trial.status in ("pruned", "interrupted"):
            line += f", after {run.env_steps / tuning.total_steps:.0%} of its steps"
        for best in best_first(tuning.trials, tuning.goal)[:1]:
            line += f". Best so far: {best.name}, {number(best.final[tuning.goal.key])}"
        return line


def _start_point(tuning: Tuning) -> dict[str, float] | None:
    start, point = by_name(tuning.start.settings), {}
    for name, each in tuning.space.items():
        position = each.position(start[name]) if name in start else None
        if position is None:
            return None
        point[name] = position
    return point
