import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ppo_lightning.reports.runs import Run
from ppo_lightning.reports.scores import difference, interquartile_mean, mean_score, normalized


def run(variant, env, final, status="finished"):
    metrics = {"episode/return": np.array([np.nan, 0, final])}
    return Run(variant, env, 0, status, metrics=metrics, random_return={"a": 10, "b": -100}[env])


def test_random_play_scores_0_and_the_best_run_1():
    table = normalized(
        [
            run("x", "a", 110),
            run("x", "a", 60),
            run("x", "b", -75),
            run("y", "a", -15, "diverged"),
            run("y", "a", 9999, "failed"),
            run("y", "b", -50),
        ]
    )
    assert {name: {env: list(own[env]) for env in own} for name, own in table.items()} == {
        "x": {"a": [1, 0.5], "b": [0.5]},
        "y": {"a": [-0.25], "b": [1]},
    }
    assert mean_score(table["x"]) == (0.625, None, None)
    assert difference(table["y"], table["x"]).value == -0.25


def test_the_interquartile_mean_drops_a_quarter_at_each_end():
    scores = {"a": np.array([-50.0, 2, 3, 90]), "b": np.array([1.0, 4, 7, 8])}
    assert interquartile_mean(scores).value == 4


def test_with_many_seeds_intervals_are_those_of_the_normal_theory():
    first, second = np.random.default_rng(0).normal(size=(2, 400))
    _, low, high = mean_score({"a": first})
    assert (high - low) / 2 == pytest.approx(1.96 * first.std() / 20, rel=0.05)
    _, low, high = difference({"a": second}, {"a": first})
    assert (high - low) / 2 == pytest.approx(1.96 * np.hypot(first.std(), second.std()) / 20, 0.05)


@given(st.lists(st.integers(-9, 9), min_size=1, max_size=4))
def test_differences_between_environments_do_not_widen_an_interval(levels):
    scores = {str(at): np.full(3, float(level)) for at, level in enumerate(levels)}
    assert mean_score(scores) == pytest.approx([np.mean(levels)] * 3)
