from pathlib import Path
from statistics import median

import pytest
from scipy import stats

from ppo_lightning.studies.setups import Setup
from ppo_lightning.tuning.goal import Goal
from ppo_lightning.tuning.importance import importances
from ppo_lightning.tuning.pruning import is_behind
from ppo_lightning.tuning.ranges import Choices, Interval
from ppo_lightning.tuning.record import Tuning
from ppo_lightning.tuning.sampling import propose
from ppo_lightning.tuning.trials import Trial
from ppo_lightning.tuning.verdict import judge

RETURN, LIMITED = Goal("return", {}), Goal("return", {"cost": 1})
SPACE = {"x": Interval(0.0, 1.0), "idle": Choices(["a", "b"])}


def rerun(*scores, goal=RETURN):
    """The start's scores come first. None is a run that diverged at a high return."""
    start = Setup("start", [], {"x": 0.0, "idle": "a"}, {}, {}, False)
    tuning = Tuning(Path(), start, {}, SPACE, goal, 100)
    for number, own in enumerate(scores):
        point = {"x": number / 10, "idle": 0}
        tuning.trials.append(Trial(number, point, 0, "finished", final={"return": number}))
        for seed, score in enumerate(own):
            status, score = ("diverged", 1000) if score is None else ("finished", score)
            tuning.reruns.append(Trial(number, point, seed, status, final={"return": score}))
    return judge(tuning)


def test_intervals_are_students_and_welchs_and_rivals_share_the_risk():
    start, first, second = [1, 2, 4], [11, 15, 12, 13], [0, 5, 9]
    verdict = rerun(start, first, second)
    mean = stats.ttest_1samp(first, 0).confidence_interval(0.95)
    gain = stats.ttest_ind(first, start, equal_var=False).confidence_interval(0.975)
    assert verdict.finalists[1].mean == pytest.approx((12.75, *mean))
    assert verdict.gains[1][1:] == pytest.approx(tuple(gain))
    assert verdict.winner.number == 1 and verdict.is_proven


@pytest.mark.parametrize(
    ("scores", "winner", "is_proven", "words"),
    [
        (([5, 5], [5, 5]), 0, False, "Nothing beat the starting config on fresh seeds"),
        (([1, 9], [2, 11]), 1, False, "Nothing beat the starting config by more than luck"),
        (([1, 2], [50, None]), 0, False, "Nothing beat"),
        (([50, None], [1, 2]), 1, True, "which diverged in 1 of 2 reruns"),
        (([60, 61, 59], [111, 135, 51], [92, 87, 88]), 2, True, "trial-2 beat"),
        (([60, 61, 59], [311, 335, 51], [92, 87, 88]), 1, False, "trial-2 beat"),
        (([1, 2], [50]), 1, False, "That may be luck"),
    ],
)
def test_the_verdict_claims_no_more_than_the_reruns_show(scores, winner, is_proven, words):
    verdict = rerun(*scores)
    assert (verdict.winner.number, verdict.is_proven) == (winner, is_proven)
    assert words in verdict.words


def test_lower_may_be_better():
    verdict = rerun([9, 9.1], [1, 1.1], [20, 20.1], goal=Goal("return", {}, lower_is_better=True))
    assert verdict.winner.number == 1 and verdict.is_proven


@pytest.mark.parametrize(
    ("figures", "rivals", "behind"),
    [
        ({"return": 1, "cost": 0}, 4, True),
        ({"return": 1, "cost": 0}, 3, False),
        ({"return": 2, "cost": 0}, 4, False),  # only half are ahead
        ({"return": 2, "cost": 5}, 4, True),
        ({"return": 9, "cost": 5}, 4, False),  # it may yet come back within the limit
        ({}, 4, False),  # no episode has ended
    ],
)
def test_a_trial_is_behind_if_most_others_were_ahead_at_its_stage(figures, rivals, behind):
    others = [
        Trial(n, {}, 0, stages=[{"return": n, "cost": 0}, {"return": 99, "cost": 0}])
        for n in range(1, rivals + 1)
    ]
    trial = Trial(9, {}, 0, stages=[figures])
    assert is_behind(trial, [*others, trial], LIMITED) == behind
    assert not is_behind(Trial(0, {}, 0, stages=[figures]), others, LIMITED)


def test_the_sampler_finds_the_best_within_the_limit():
    trials = []
    for number in range(30):
        point = propose(SPACE, trials, LIMITED, number)
        final = {"return": point["x"], "cost": point["x"] / 0.4}
        trials.append(Trial(number, point, 0, "finished", final=final))
    assert median(abs(trial.point["x"] - 0.4) for trial in trials[-10:]) < 0.1


def test_importance_is_the_adjusted_share_of_variance_and_sees_a_peak():
    trials = [
        Trial(0, {"x": x, "idle": idle}, 0, "finished", final={"return": -abs(x - 0.5)})
        for x in (0.0, 0.5, 1.0)
        for idle in (0, 0, 1, 1)
    ]
    assert importances(SPACE, trials, RETURN) == pytest.approx({"x": 1, "idle": 0})
    for place, trial in enumerate(trials):
        trial.final = {"return": place + 100 * trial.point["idle"]}
    # Ranks 0 to 11 have variance 13, and each half of them 3.5.
    assert importances(SPACE, trials, RETURN)["idle"] == pytest.approx(1 - 3.5 / 13)
    assert importances(SPACE, trials[:9], RETURN) == {}
    for trial in trials:
        trial.final = {"return": 1, "cost": 0}
    assert importances(SPACE, trials, LIMITED) == {}
