import numpy as np
import pytest
import torch
from helpers import fit, small_data, small_ppo
from tensordict import TensorDict
from toy_envs import Counter

from ppo_lightning import ClipRewards, ScaleRewards


def test_scaling_uses_the_deviation_of_returns_carried_across_rollouts():
    scale = ScaleRewards()
    for reward, done in (([2.0, 2, 4], [False, True, False]), ([2.0, 8, 1], [False, False, False])):
        batch = scale(
            TensorDict({"reward": torch.tensor([reward]), "done": torch.tensor([done])}, [1, 3]),
            0.5,
        )
    deviation = np.std([2, 3, 4, 4, 10, 6])
    assert batch["reward"][0].tolist() == pytest.approx(np.array([2, 8, 1]) / deviation)


def test_clipping():
    batch = ClipRewards()(TensorDict({"reward": torch.tensor([[-5, 0.5, 5]])}, [1, 3]), 0.9)
    assert batch["reward"].tolist() == [[-1, 0.5, 1]]


@pytest.mark.parametrize(
    "wrappers", [[], [{"class_path": "ClipReward", "init_args": {"max_reward": 0.1}}]]
)
def test_logged_returns_are_raw(wrappers):
    model = small_ppo(transforms=[ClipRewards(0.25), ScaleRewards()])
    last = fit(model, small_data(Counter, env_kwargs={"lengths": [3]}, wrappers=wrappers))[-1]
    assert last["episode/return"] == 3
    assert last["scale_rewards/return_std"] < 0.25
