"""Each kind of observation and action, on a task that it takes to learn."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import fit, small_data, small_ppo
from toy_envs import Counter, Match, Recall

from ppo_lightning import GAE, ActorCritic, Linear


def dot(shape):
    images = np.zeros((2, *shape), np.uint8)
    images[0].flat[: images[0].size // 4] = images[1].flat[-images[0].size // 4 :] = 200
    return Box(0, 255, shape, np.uint8), list(images)


VECTOR = (Box(100, 104, (2,)), np.float32([[100, 103], [104, 101]]))
CHOICE = (Discrete(3, start=5), [5, 7])
MANY = (MultiDiscrete([2, 3]), np.array([[0, 2], [1, 0]]))
FLAGS = (MultiBinary(2), np.int8([[0, 1], [1, 0]]))
MIXED = (
    Dict(a=Tuple([CHOICE[0], VECTOR[0]])),
    [{"a": pair} for pair in zip(CHOICE[1], VECTOR[1], strict=True)],
)
TASKS = {
    "vector to choice": (VECTOR, CHOICE, "gaussian"),
    "choice to gaussian": (CHOICE, VECTOR, "gaussian"),
    "choice to squashed": (CHOICE, VECTOR, "squashed"),
    "choice to beta": (CHOICE, VECTOR, "beta"),
    "many to flags": (MANY, FLAGS, "gaussian"),
    "flags to many": (FLAGS, MANY, "gaussian"),
    "nested to nested": (MIXED, MIXED, "gaussian"),
    "grid": (dot((5, 5, 3)), CHOICE, "gaussian"),
    "picture": (dot((1, 36, 36)), CHOICE, "gaussian"),
}


@pytest.mark.parametrize("task", TASKS)
def test_learns_to_match(task):
    """Ignoring the observation scores 0, and the best policy 1."""
    observations, actions, head = TASKS[task]
    model = small_ppo(
        agent=ActorCritic(continuous_head=head),
        update_epochs=4,
        minibatch_size=64,
        learning_rate=2e-3,
    )
    rollouts = 16 if head == "beta" else 8
    data = small_data(partial(Match, *observations, *actions), rollouts, num_envs=8)
    fit(model, data)
    assert np.mean(data.evaluate(model.agent, episodes=20, seed=0)) > 0.9


@pytest.mark.parametrize(("memory", "low", "high"), [("lstm", 1.8, 2), (None, -1, 1)])
def test_learns_masks_memory_and_mixed_actions_at_once(memory, low, high):
    agent = ActorCritic(memory=memory, sequence_length=4, critic_only=["secret"])
    model = small_ppo(agent=agent, update_epochs=4, minibatch_size=128, learning_rate=3e-3)
    data = small_data(Recall, rollouts=13, num_envs=16)
    fit(model, data)
    assert low < np.mean(data.evaluate(model.agent, episodes=100, seed=0)) <= high


@pytest.mark.parametrize("lengths", [[1], [3, 7]])
def test_under_a_time_limit_the_critic_learns_the_endless_return(lengths):
    model = small_ppo(estimator=GAE(0.8), learning_rate=0.02, schedules={"learning_rate": Linear()})
    endless = {"truncate": True, "blind": True, "lengths": lengths}
    fit(model, small_data(Counter, rollouts=30, env_kwargs=endless))
    features, _ = model.agent.critic_tower({"observation": torch.zeros(1, 1)}, None)
    assert model.agent.critic_output(features).item() == pytest.approx(1 / (1 - 0.8), abs=0.1)
