"""The median stopping rule, for a goal that may have limits.

Optuna's pruners take one number, and its median pruner judges a trial by the best that it ever had.
"""

from collections.abc import Sequence

from ppo_lightning.tuning.goal import Figures, Goal
from ppo_lightning.tuning.trials import START, Trial

#: The shares of its steps after which a trial is judged.
STAGES = (0.25, 0.5, 0.75)
FEWEST_RIVALS = 4


def is_behind(trial: Trial, trials: Sequence[Trial], goal: Goal) -> bool:
    """Whether over half of the others that reached its latest stage were ahead of it there."""
    stage = len(trial.stages) - 1
    if trial.number == START or stage < 0 or goal.key not in trial.stages[stage]:
        return False
    others = [each.stages[stage] for each in trials if each is not trial and each.stages[stage:]]
    rivals = [figures for figures in others if goal.key in figures]
    ahead = sum(_is_ahead(figures, trial.stages[stage], goal) for figures in rivals)
    return len(rivals) >= FEWEST_RIVALS and ahead > len(rivals) / 2


def _is_ahead(first: Figures, second: Figures, goal: Goal) -> bool:
    """In return and in cost alike, since a policy that learns often passes a limit on its way."""
    ours, theirs = goal.rank(first), goal.rank(second)
    return ours != theirs and all(a >= b for a, b in zip(ours, theirs, strict=True))
