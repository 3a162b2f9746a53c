"""Where a compiled run's time goes: the median of each stage, over the rollouts of one ``fit``.

python benchmarks/stages.py tensor

Stages are timed in the main thread's CPU time. A stage does not count the stages inside it.
"""

import sys
import tempfile
import time
from collections import Counter
from functools import wraps
from pathlib import Path
from statistics import median

from speed import our_command
from timing import FIT
from workloads import WARMUP_ROLLOUTS

from ppo_lightning import PPO, Learner
from ppo_lightning.cli import main
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.tracing.program import Trace
from ppo_lightning.updates.guard import Guard
from ppo_lightning.updates.learner import PlannedLearner

AROUND = "checks, logging and Lightning's loop"
STAGES = {
    "collecting": [(ArrayCollector, "rollout")],
    "the update": [(Learner, "run_epoch")],
    "the passes": [(PPO, "training_step")],
    AROUND: [
        (Trace, "is_current"),
        (Guard, "follow"),
        (PlannedLearner, "plan"),
        *((PPO, name) for name in ("set_learning_rate", "apply_schedules", "record_update")),
    ],
    "graph": [(Trace, "run")],
}


class Stopwatch:
    def __init__(self) -> None:
        self.rollouts, self.open, self.since = [Counter()], [AROUND], time.thread_time()

    def lap(self) -> None:
        then, self.since = self.since, time.thread_time()
        self.rollouts[-1][self.open[-1]] += self.since - then

    def timing(self, function, stage: str):
        @wraps(function)
        def timed(*arguments, **keywords):
            self.lap()
            if stage == "collecting":
                self.rollouts.append(Counter())
            self.open.append(f"{self.open[-1]}, in graphs" if stage == "graph" else stage)
            try:
                return function(*arguments, **keywords)
            finally:
                self.lap()
                self.open.pop()

        return timed


if __name__ == "__main__":
    watch, lazily = Stopwatch(), Trace.run
    Trace.run = lambda *arguments: list(lazily(*arguments))
    for stage, methods in STAGES.items():
        for owner, name in methods:
            setattr(owner, name, watch.timing(getattr(owner, name), stage))
    with tempfile.TemporaryDirectory() as scratch:
        main(our_command("ours", sys.argv[1], Path(scratch, "run"))[len(FIT) - 1 :])
    steady = watch.rollouts[1 + WARMUP_ROLLOUTS : -1]
    medians = {stage: median(each[stage] for each in steady) for stage in sorted(steady[0])}
    for stage, seconds in medians.items():
        print(f"{stage:40} {1e3 * seconds:6.1f} ms {seconds / sum(medians.values()):4.0%}")
