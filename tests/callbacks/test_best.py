"""What ``best.ckpt`` holds."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import checkpoint, rows, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import EMAWeightAveraging
from tensordict import TensorDict
from toy_envs import Risky
from toy_games import Fold

from ppo_lightning import (
    ActorCritic,
    Constraint,
    PettingZooRollouts,
    PPOWarning,
    load_policy,
    run_folder,
)
from ppo_lightning.callbacks.trials import Trial, read_endings


class Dial(gym.Env):
    """Each step pays the action's first number, and costs its second."""

    observation_space, action_space = Discrete(2), Box(-1, 1, (2,))

    def __init__(self, length=1):
        self.length = length

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        pay, cost = np.round(action.astype(float), 2) / self.length
        return 0, pay, self.steps == self.length, False, {"cost": cost}


class Walk(Dial):
    """-1 a step. A positive action reaches the goal in 3 steps, and any other 1 time in 2 in 1."""

    def step(self, action):
        self.steps += 1
        lucky = self.steps == 1 and action[0] <= 0 and np.random.rand() < 0.5
        return 0, -1.0, lucky or (action[0] > 0 and self.steps >= 3), self.steps == 40, {}


class Script(Callback):
    """After update number n, the policy plays ``actions[n - 1]``. It begins with 0."""

    def __init__(self, actions):
        self.actions = actions

    def on_train_batch_end(self, trainer, pl_module, *_):
        with torch.no_grad():
            action = torch.tensor(self.actions[trainer.current_epoch])
            pl_module.agent.actor_output.weight.zero_()
            pl_module.agent.actor_output.bias.copy_(action)


def scripted(actions, env=Dial, limit=None, folder="run", more=(), fit=None, data=None, **settings):
    """Train, and give the action of ``best.ckpt``."""
    agent = ActorCritic(hidden_sizes=[2], initial_log_std=-12)
    streams = None if limit is None else {"cost": Constraint(limit)}
    model = small_ppo(
        agent=agent, streams=streams, learning_rate=0, update_epochs=1, minibatch_size=999
    )
    sizes = {"num_envs": 2, "rollout_steps": 50, "signals": list(streams or ())} | (data or {})
    fit = dict(fit or {})
    hooks = [Script(actions), *more]
    arguments = run_folder(folder, callbacks=hooks, logger=False, report=False, **settings)
    trainer = Trainer(accelerator="cpu", max_epochs=fit.pop("max_epochs", -1), **arguments)
    trainer.fit(model, small_data(env, len(actions), **sizes), **fit)
    return load_policy(f"{folder}/checkpoints/best.ckpt").predict(0).astype(float).round(2).tolist()


def same(*values):
    return [[value, value] for value in values]


def test_the_weights_that_an_update_has_just_ruined_are_not_credited_with_the_peak():
    assert scripted(same(0.2, 0.6, -0.9, 0.1, 0.1)) == [0.6, 0.6]
    assert checkpoint("run", "best")["ppo_lightning"]["env_steps"] == 200


def test_a_run_that_is_still_at_its_best_gives_its_last_weights():
    assert scripted(same(0.1, 0.2, 0.3)) == [0.3, 0.3]


@pytest.mark.parametrize("settings", [{}, {"eval_every": 100, "eval_episodes": 1}])
def test_it_is_the_best_that_meets_the_limit(settings):
    actions = [[0.1, 0.1], [0.3, 0.2], [0.9, 0.5], [0.8, 0.3], [0.2, 0], [0.7, 0.4], [0.7, 0.4]]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*limit")
        assert scripted(actions, limit=0.2, **settings) == [0.3, 0.2]
    assert checkpoint("run", "best")["picked_by"]["within_limits"]


def test_if_none_meets_the_limit_it_is_the_nearest_and_says_so():
    with pytest.warns(
        PPOWarning, match="nearest, whose episode/cost is 0.30 against a limit of 0.20"
    ):
        assert scripted(same(0.5, 0.3, 0.9, 0.6), limit=0.2) == [0.3, 0.3]
    assert not checkpoint("run", "best")["picked_by"]["within_limits"]


def test_where_the_window_spans_many_updates_the_cost_is_that_of_the_saved_weights():
    rising = same(*np.arange(1, 41) / 100)
    _, cost = scripted(rising, limit=0.2, data={"num_envs": 1, "rollout_steps": 10})
    assert 0.1 < cost <= 0.2
    assert max(float(row["episode/cost"]) for row in rows("run")[:25]) < 0.2  # it lags by 0.045


def test_short_episodes_that_end_first_do_not_flatter_a_policy():
    actions = same(*[-0.5] * 21, *[0.5] * 24)
    assert scripted(actions, Walk, data={"num_envs": 210, "rollout_steps": 2}) == [0.5, 0.5]
    logged = [float(row["episode/return"]) for row in rows("run")]
    assert (max(logged[:21]), logged[-1]) == (-1, -3)


def test_a_run_shorter_than_a_trial_gives_its_latest_policy():
    assert scripted(same(0.5, 0.4), data={"env_kwargs": {"length": 25}}) == [0.4, 0.4]


def test_of_equally_good_policies_it_is_a_late_one():
    folder = run_folder("run", logger=False, report=False)
    model = small_ppo(learning_rate=0, update_epochs=1, minibatch_size=999)
    Trainer(accelerator="cpu", **folder).fit(model, small_data(Risky, 30, rollout_steps=50))
    lucky = max(rows("run"), key=lambda row: float(row["episode/return"]))
    assert checkpoint("run", "best")["ppo_lightning"]["env_steps"] > int(lucky["env_steps"])


@pytest.mark.parametrize("stop", [5, 8])
def test_a_resume_picks_as_the_whole_run_does_also_in_another_folder(stop):
    """A trial takes three rollouts. At 5, newer weights stand in for the best in ``best.ckpt``."""
    actions = same(0.1, 0.2, 0.7, 0.8, 0.9, 0.9, 0.1, 0.1, 0)
    data = {"env_kwargs": {"length": 3}}
    scripted(actions, data=data, folder="first", fit={"max_epochs": stop})
    assert scripted(actions, data=data, fit={"ckpt_path": "first/checkpoints/last.ckpt"}) == [
        0.8,
        0.8,
    ]


@pytest.mark.parametrize(("settings", "best"), [({}, 0.8), ({"eval_every": 100}, 0.4)])
def test_with_weight_averaging_it_holds_the_weights_that_earned_the_score(settings, best):
    average = EMAWeightAveraging(decay=0.5)
    assert scripted(same(0, 0.8, -0.8, -0.8), more=[average], **settings) == [best, best]


@pytest.mark.parametrize("settings", [{}, {"eval_every": 20, "eval_episodes": 2}])
def test_in_a_game_with_a_constant_sum_it_is_the_latest(settings):
    data = PettingZooRollouts(Fold, num_envs=2, rollout_steps=30, total_steps=400)
    folder = run_folder("run", logger=False, report=False, **settings)
    Trainer(accelerator="cpu", **folder).fit(small_ppo(minibatch_size=999), data)
    best, last = (checkpoint("run", name)["state_dict"] for name in ("best", "last"))
    torch.testing.assert_close(best, last, rtol=0, atol=0)


@given(
    st.lists(st.lists(st.integers(1, 9), min_size=1, max_size=4), min_size=1, max_size=4),
    st.integers(1, 6),
    st.integers(1, 12),
)
def test_a_trial_holds_the_episodes_that_began_in_its_rollouts(cycles, steps, size):
    horizon = 160
    lengths = torch.zeros(len(cycles), horizon, dtype=torch.long)
    begun = []
    for row, cycle in enumerate(cycles):
        start = 0
        for length in cycle * horizon:
            if start + length <= horizon:
                lengths[row, start + length - 1] = length
                begun.append((start // steps, length))
            start += length
    first = 2
    last = sorted(rollout for rollout, _ in begun if rollout >= first)[size - 1]
    sample = np.array([length for rollout, length in begun if first <= rollout <= last])

    trial, playing = Trial(size), []
    for number, part in enumerate(lengths.split(steps, 1)):
        totals = {"episode_length": part, "episode_return": -part.float()}
        played = TensorDict(totals | {"terminated": part > 0, "done": part > 0}, part.shape)
        endings = read_endings(played, [], playing)
        playing = endings.is_playing
        if number >= first:
            trial.add(endings, steps)
        if trial.is_over:
            break
    assert (trial.ended, trial.means["episode/return"], trial.deviation) == pytest.approx(
        (len(sample), -sample.mean(), sample.std()), abs=1e-6
    )
