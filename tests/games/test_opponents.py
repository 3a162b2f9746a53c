"""Saved policies as fixed opponents."""

import logging
from functools import partial

import numpy as np
import pytest
from gymnasium.spaces import Box
from helpers import collect, fit, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from toy_games import Payout, Race

from ppo_lightning import PettingZooRollouts, SelfPlay, load_policy


def data(game, fixed=None, **settings):
    opponents = fixed and SelfPlay(fixed, fixed_share=1, earlier_share=0)
    settings = {"num_envs": 1, "rollout_steps": 4, "total_steps": 1} | settings
    return PettingZooRollouts(game, opponents=opponents, **settings)


def save(path, rollouts, **settings):
    model = small_ppo(**settings)
    fit(model, rollouts)
    model.trainer.save_checkpoint(path)
    return model


def test_a_fixed_opponents_digest_follows_its_weights_but_not_while_fit_plays_it():
    save("rival.ckpt", data(Race))
    rollouts = data(Race, ["rival.ckpt", "random"])
    first = rollouts.source_digests()
    assert list(first) == ["the fixed opponent 'rival.ckpt'"]
    save("rival.ckpt", data(Race))
    assert rollouts.source_digests() == first

    further = save("other.ckpt", data(Race, total_steps=12))

    def train_it_further(trainer, model):
        further.trainer.save_checkpoint("rival.ckpt")
        assert rollouts.source_digests() == first

    fit(small_ppo(), rollouts, [LambdaCallback(on_train_epoch_end=train_it_further)])
    assert rollouts.source_digests() != first


def test_results_against_an_opponent_that_has_changed_are_forgotten():
    save("rival.ckpt", data(Race))
    save("run.ckpt", data(Race, ["rival.ckpt"], rollout_steps=24))
    save("rival.ckpt", data(Race, total_steps=12))
    resumed = data(Race, ["rival.ckpt"], total_steps=100)
    (row,) = fit(small_ppo(), resumed, ckpt_path="run.ckpt", max_epochs=2)
    assert "versus/rival/return" not in row


def test_a_resume_against_other_opponents_restarts_the_games(caplog):
    save("run.ckpt", data(Race, ["random"]))
    with caplog.at_level(logging.INFO):
        fit(small_ppo(), data(Race, total_steps=12), ckpt_path="run.ckpt")
    assert "episodes restart, since there is a change in data.opponents" in caplog.text


class Clock(Payout):
    """It shows a time that float32 would round, and pays each agent the other's action."""

    def __init__(self, now):
        super().__init__([[0, 0]])
        self.now = now

    def observation_space(self, agent):
        return Box(1e9, 1e9 + 20, (1,), np.float64)

    def action_space(self, agent):
        return Box(-9, 9, (1,))

    def reset(self, seed=None, options=None):
        super().reset()
        self.next += 1
        return dict.fromkeys(self.agents, np.array([self.now + self.next % 2])), {}

    def step(self, actions):
        self.agents, rewards = [], {"p0": actions["p1"][0], "p1": actions["p0"][0]}
        return {}, rewards, dict.fromkeys(actions, True), {}, {}


@pytest.mark.parametrize("teams", [None, {"x": "p0", "y": "p1"}])
def test_large_numbers_keep_their_changes_and_an_opponent_reads_them_as_it_was_trained_to(teams):
    early, late = (partial(Clock, 1e9 + seconds) for seconds in (0, 3))
    name = "x/observation" if teams else "observation"
    seen = collect(data(early, teams=teams))["observation", name]
    assert seen[0].flatten().diff().abs().tolist() == [1, 1, 1]

    model = save("rival.ckpt", data(early, teams=teams), learning_rate=0.03)
    rival = load_policy("rival.ckpt")
    expected = [rival.predict([1e9 + now], agent=agent)[0] for now, agent in ((4, "p1"), (3, "p0"))]
    found = data(late, ["rival.ckpt"], teams=teams).evaluate(model.agent, 2, seed=0)
    assert found == pytest.approx(expected, abs=1e-5)
