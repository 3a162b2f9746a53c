from functools import partial

import numpy as np
import pytest
import torch
from batched_envs import Clock
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import collect, fit, small_data, small_ppo
from toy_envs import Toll

from ppo_lightning import GymRollouts, PPOError, PPOWarning
from ppo_lightning.batch import valid_steps


def vector(mode, **settings):
    return SyncVectorEnv([partial(Toll, **settings)] * 2, autoreset_mode=mode)


class CostlyClock(Clock):
    def step(self, state, action):
        return *super().step(state, action), {"cost": 10 * state["count"] + 1}


@pytest.mark.parametrize("source", ["sync", "async", "torchrl", *AutoresetMode])
def test_a_signal_counts_on_its_own_step_and_sums_across_rollouts(source):
    settings = {"signals": ["cost"], "rollout_steps": 4, "num_envs": 2}
    if isinstance(source, str):
        data = GymRollouts("toy_envs:Toll-v0", backend=source, num_workers=1, **settings)
    else:
        data = GymRollouts(vector(source), **settings)
    row = collect(data, rollouts=4)[1]
    row = row[valid_steps(row)][:12]
    assert row["info", "cost"].tolist() == [0, 0, 1, 0, 0, 0] * 2
    assert row["episode_signals", "cost"].tolist() == [0, 0, 0, 0, 0, 1] * 2


def test_a_tensor_env_gives_signals_as_a_fourth_item():
    row = collect(small_data(CostlyClock, signals=["cost"], rollout_steps=4))[0]
    assert row["info", "cost"].tolist() == [1, 11, 1, 11]
    assert row["episode_signals", "cost"].tolist() == [0, 12, 0, 12]
    with pytest.raises(PPOError, match="signals names 'cost', so step must return a fourth"):
        collect(small_data(Clock, signals=["cost"]))


@pytest.mark.parametrize("cost", [2, True, np.float32([2]), torch.tensor(2.0)])
def test_any_kind_of_number_is_logged_as_an_episodes_sum(cost):
    row = fit(small_ppo(), small_data(partial(Toll, cost=cost), signals="cost", rollouts=1))[0]
    assert row["episode/cost"] == float(np.sum(np.asarray(cost))) and "info/cost" not in row


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize(
    ("cost", "message"),
    [(np.nan, "nan in 'info/cost' at its step 2"), (np.ones(2), "cost.* must be .*one")],
)
def test_a_signal_that_is_no_number_is_refused(cost, message, batched):
    env = vector(AutoresetMode.SAME_STEP, cost=cost) if batched else partial(Toll, cost=cost)
    with pytest.raises(PPOError, match=message):
        collect(small_data(env, signals=["cost"]))


def test_a_misspelt_signal_is_reported():
    with pytest.warns(PPOWarning, match="signals names 'cots', but no step"):
        fit(small_ppo(), small_data(Toll, signals=["cots"]))


@pytest.mark.parametrize(
    "settings",
    [
        {"signals": ["return"]},
        {"signals": "a", "info_keys": "a"},
    ],
)
def test_a_signal_that_would_not_be_summed_is_refused(settings):
    with pytest.raises(PPOError, match=r"episode/return|in both"):
        GymRollouts(**settings)
