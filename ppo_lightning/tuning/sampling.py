"""Asking Optuna for the next trial.

Its study lives in memory, and is made anew for each question. It gets positions, and places in the
ranking. TPE reads no more of a result than its place, and this way limits and divergence count.
"""

from collections.abc import Mapping, Sequence

import optuna
from optuna.samplers import TPESampler
from optuna.trial import TrialState, create_trial

from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.ranges import Range
from ppo_lightning.tuning.trials import Trial, places

RANDOM_TRIALS = 8


def propose(
    space: Mapping[str, Range], trials: Sequence[Trial], goal: Goal, seed: int
) -> dict[str, float]:
    """It keeps away from trials that are still running."""
    study = _new_study(seed)
    distributions = {name: each.distribution for name, each in space.items()}
    for trial, place in zip(trials, places(trials, goal), strict=True):
        if trial.point is not None:
            state = TrialState.COMPLETE if trial.is_settled else TrialState.RUNNING
            value = place if trial.is_settled else None
            study.add_trial(
                create_trial(
                    state=state, value=value, params=trial.point, distributions=distributions
                )
            )
    return dict(study.ask(distributions).params)


def _new_study(seed: int) -> optuna.Study:
    sampler = TPESampler(
        seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=True
    )
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.WARNING)  # it announces each study
    try:
        return optuna.create_study(direction="maximize", sampler=sampler)
    finally:
        optuna.logging.set_verbosity(verbosity)
