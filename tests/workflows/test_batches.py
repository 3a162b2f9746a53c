"""A loaded policy's batches, probabilities and values."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from helpers import collect, small_data
from torch.testing import assert_close

from ppo_lightning import ActorCritic, Policy, Spaces
from ppo_lightning.errors import SettingError

NESTED = Dict(a=Discrete(3, start=1), b=Box(-1, 1, (2,)))


def policy_for(observation, action, mask_source=None, critic=True, **settings):
    spaces = Spaces.from_gymnasium(observation, action, mask_source=mask_source)
    agent = ActorCritic(**settings)
    agent.build(spaces, critic=critic)
    torch.nn.init.normal_(agent.actor_output.weight)
    return Policy(agent, spaces)


@pytest.mark.parametrize("rows", [1, 5])
def test_a_batch_gets_the_actions_that_its_rows_get(rows):
    policy, space = policy_for(NESTED, NESTED), gym.vector.utils.batch_space(NESTED, rows)
    space.seed(0)
    batch = space.sample()
    singles = list(gym.vector.utils.iterate(space, batch))
    expected = {key: np.stack([policy.predict(one)[key] for one in singles]) for key in "ab"}
    for given in (batch, singles, {key: torch.tensor(part) for key, part in batch.items()}):
        assert_close(policy.predict_batch(given), expected)
    assert space.contains(policy.predict_batch(batch, sample=True))


def test_each_row_has_its_own_memory_and_mask():
    policy = policy_for(Box(-9, 9, (1,)), NESTED, "info", memory="lstm")
    steps, masks = np.random.default_rng(0).normal(size=(3, 2, 1)), np.eye(3)[[2, 0]]
    for step, starts in zip(steps, ([0, 0], [0, 0], [0, 1]), strict=True):
        together = policy.predict_batch(step, action_mask=masks, episode_starts=starts)
    assert together["a"].tolist() == [3, 1]
    with pytest.raises(SettingError, match="remembers 2 rows"):
        policy.predict_batch(steps[0, :1], action_mask=masks[:1])
    for row, first in ((0, 0), (1, 2)):
        policy.reset()
        alone = [policy.predict(step[row], action_mask=masks[row]) for step in steps[first:]]
        assert_close(together["b"][row], alone[-1]["b"])


@pytest.mark.parametrize("given", [[0.0, 1.0], np.zeros((3, 4)), [], [[0, np.nan]], 3])
def test_what_is_no_batch_is_refused(given):
    with pytest.raises(SettingError, match=r"predict_batch takes rows|NaN"):
        policy_for(Box(-1, 1, (2,)), Discrete(2)).predict_batch(given)


def test_probabilities_are_the_softmax_of_the_allowed_choices():
    policy = policy_for(Box(-1, 1, (1,)), Dict(a=Discrete(2), b=MultiDiscrete([3, 2])), "info")
    odds = torch.tensor([1, 3, 2, 5, 6, 1, 1.0])
    policy.agent.actor_output.load_state_dict({"weight": torch.zeros(7, 64), "bias": odds.log()})
    found = policy.action_probabilities([0], action_mask={"b": [1, 0, 1, 1, 1]})
    assert found["a"] == pytest.approx([0.25, 0.75])
    assert found["b"] == [pytest.approx([0.25, 0, 0.75]), pytest.approx([0.5, 0.5])]
    with pytest.raises(SettingError, match="discrete actions"):
        policy_for(NESTED, NESTED).action_probabilities(NESTED.sample())


@pytest.mark.parametrize("settings", [{}, {"memory": "gru"}, {"memory": "lstm", "shared": True}])
def test_the_value_is_the_one_that_training_saw(settings):
    data, agent = small_data(num_envs=1), ActorCritic(**settings)
    batch = collect(data, agent)
    with torch.no_grad():
        batch = agent.annotate(batch)[0]
    policy = Policy(agent, data.spaces)
    for step in batch:
        if step["is_init"]:
            policy.reset()
        assert policy.value(step["observation"]) == pytest.approx(
            float(step["old_value"]), abs=1e-5
        )
        policy.predict(step["observation"])


def test_a_value_that_cannot_be_known_is_refused():
    with pytest.raises(SettingError, match="without a critic"):
        policy_for(Discrete(2), Discrete(2), critic=False).value(0)
    policy = policy_for(Discrete(2), Discrete(2), memory="gru")
    policy.predict(0)
    with pytest.raises(SettingError, match="before each predict"):
        policy.value(0)
