"""One run of a search, and how it ranks among the others."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ppo_lightning.tuning.goal import Goal

START = 0
#: "refused" is for values that ``fit`` takes one by one, but not together. It costs no run.
SETTLED = ("finished", "pruned", "diverged", "failed", "refused")


@dataclass
class Trial:
    """A rerun has its trial's number and point, and another seed."""

    number: int
    point: dict[str, float] | None  #: a position in each range; None if the start is outside them
    seed: int
    status: str = "pending"
    error: str = ""
    folder: str = ""  #: inside the search's
    final: dict[str, float] = field(default_factory=dict)  #: the goal's figures, as last logged
    stages: list[dict[str, float]] = field(default_factory=list)  #: the same, at each stage
    seconds: float = 0.0  #: of training
    overhead: float | None = None  #: seconds of starting and ending; unknown after a resume

    @property
    def name(self) -> str:
        return "start" if self.number == START else f"trial-{self.number}"

    @property
    def is_settled(self) -> bool:
        return self.status in SETTLED


def standing(trial: Trial, goal: Goal) -> tuple[float, ...]:
    """Higher is better. A trial that broke down is last, however well it had done until then."""
    if goal.key not in trial.final or trial.status not in ("finished", "pruned"):
        return (0,)
    if trial.status == "pruned":
        return 1, len(trial.stages), *goal.rank(trial.final)
    return 2, *goal.rank(trial.final)


def places(trials: Sequence[Trial], goal: Goal) -> list[float]:
    """Each one's place, counted from the worst. Equals share the middle of theirs."""
    own = [standing(trial, goal) for trial in trials]
    order = sorted(own)
    return [(bisect_left(order, each) + bisect_right(order, each) - 1) / 2 for each in own]


def best_first(trials: Iterable[Trial], goal: Goal) -> list[Trial]:
    """Those that finished with a score. Of equals, the earlier is first."""
    scored = [trial for trial in trials if trial.status == "finished" and goal.key in trial.final]
    return sorted(scored, key=lambda trial: standing(trial, goal), reverse=True)
