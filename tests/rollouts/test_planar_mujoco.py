import pytest
import torch
from helpers import collect

from ppo_lightning import ActorCritic, GymRollouts
from ppo_lightning.rollouts.planar_mujoco import TASKS, PlanarMujoco


def rollouts(task, **settings):
    return GymRollouts(task, num_envs=3, rollout_steps=525, **settings)


@pytest.mark.parametrize("task", TASKS)
def test_transitions_equal_gymnasiums_bit_for_bit(task):
    batches = []
    for settings in ({}, {"env_kwargs": {"max_episode_steps": 1000}}):
        torch.manual_seed(0)
        batches.append(collect(rollouts(task, **settings), rollouts=2).to_dict())
    torch.testing.assert_close(*batches, rtol=0, atol=0)
    assert batches[0]["done"].any()
    assert batches[0]["terminated"].any() == (task != "HalfCheetah-v5")


@pytest.mark.parametrize(
    "settings",
    [{}, {"env_kwargs": {"frame_skip": 2}}, {"wrappers": ["ClipAction"]}, {"info_keys": ["x"]}],
)
def test_only_an_unchanged_task_takes_the_shortcut(settings):
    data, agent = rollouts("Hopper-v5", **settings), ActorCritic()
    agent.build(data.spaces, critic=True)
    assert isinstance(data.start(agent, 0).envs, PlanarMujoco) == (not settings)
