"""The size of a number does not stop it from being learned."""

import copy
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from gymnasium.wrappers import TransformReward
from helpers import fit, small_data, small_ppo
from toy_envs import AnySpaces, Match

from ppo_lightning import CNN, ActorCritic, Flatten, ScaleRewards, load_policy, warm_start
from ppo_lightning.agents.grouped import GroupedCategorical
from ppo_lightning.agents.heads import Categorical
from ppo_lightning.errors import PPOWarning, SettingError
from ppo_lightning.spaces import Spaces
from ppo_lightning.workflows.export import export

MARKET = np.ones((3, 8, 5), np.float32) * np.float32([100, 100, 100, 100, 1e6])
PAIRS = {
    "a table": (MARKET, MARKET + np.float32([1, 1, 1, 1, 0])),
    "a clock": (np.float64([1.7e9, 3]), np.float64([1.7e9 + 1, 3])),
    "a counter": (np.int64([2**40]), np.int64([2**40 + 1])),
    "tiny": (np.float32([1e-6]), np.float32([2e-6])),
    "tinier": (np.float32([1e-25, 0]), np.float32([2e-25, 0])),
    "huge": (np.float32([1e30]), np.float32([2e30])),
}


def matching(pair, rollouts):
    space = Box(0, np.inf if pair[0].dtype.kind == "f" else 2**62, pair[0].shape, pair[0].dtype)
    return small_data(partial(Match, space, pair, Discrete(2), [0, 1]), rollouts, num_envs=4)


@pytest.mark.parametrize("name", PAIRS)
def test_it_learns_and_the_saved_policy_tells_the_two_apart(name):
    model = small_ppo(learning_rate=3e-3)
    assert fit(model, matching(PAIRS[name], 8))[-1]["episode/return"] > 0.8
    model.trainer.save_checkpoint("saved.ckpt")
    assert [load_policy("saved.ckpt").predict(value) for value in PAIRS[name]] == [0, 1]
    later, data = small_ppo(), matching(PAIRS[name], 1)
    warm_start(later, data, "saved.ckpt")
    assert data.evaluate(later.agent, 8, 0) == [1] * 8
    if name == "a clock":
        export("saved.ckpt", output="policy.pt2")
        inputs = {"observation": torch.tensor(np.array(PAIRS[name]))}
        assert torch.export.load("policy.pt2").module()(inputs)["action"].tolist() == [0, 1]


def test_a_resume_keeps_the_origin_although_the_clock_has_moved():
    first, second = small_ppo(), small_ppo()
    fit(first, matching(PAIRS["a clock"], 1))
    first.trainer.save_checkpoint("saved.ckpt")
    data = matching([value + 50 for value in PAIRS["a clock"]], 2)
    fit(second, data, ckpt_path="saved.ckpt")
    origins = [each.spaces.observation[0].origin.tolist() for each in (first, data)]
    assert origins[0] == origins[1] and origins[0][1] == 0


def test_digits_that_the_declared_type_drops_are_reported():
    env = partial(Match, Box(0, np.inf, (1,)), [np.float64([1.7e9 + 1])] * 2, Discrete(2), [0, 1])
    with pytest.warns(PPOWarning, match="rounds to 1700000000"):
        fit(small_ppo(), small_data(env, 1))


@pytest.mark.parametrize(
    ("space", "picture"),
    [
        (Box(0, np.inf, (3, 8, 5)), False),
        (Box(-np.inf, np.inf, (3, 32, 20)), False),
        (Box(0, 1, (10, 10, 4), bool), True),
        (Box(0, 255, (7, 9, 3)), True),
        (Box(-np.inf, np.inf, (3, 32, 32)), True),
        (Box(0, np.inf, (48, 64, 1)), True),
    ],
)
def test_what_counts_as_a_picture(space, picture):
    assert Spaces.from_gymnasium(space, Discrete(2)).observation[0].is_image == picture


def test_a_checkpoint_of_the_first_release_keeps_its_rules():
    model, data = small_ppo(), matching(PAIRS["a table"], 1)
    plain = data.spaces.to_plain()
    del plain["observation"][0]["rules"], plain["observation"][0]["origin"]
    data.spaces = Spaces.from_plain(plain)
    fit(model, data)
    model.trainer.save_checkpoint("old.ckpt")
    resumed, fresh = small_ppo(), small_ppo()
    fit(resumed, matching(PAIRS["a table"], 2), ckpt_path="old.ckpt")
    fresh.build(matching(PAIRS["a table"], 2))
    agents = (load_policy("old.ckpt").agent, resumed.agent, fresh.agent)
    assert [type(agent.actor_tower.encoders[0]) for agent in agents] == [CNN, CNN, Flatten]
    assert [agent.normalizers[0].moments.any_scale for agent in agents] == [False, False, True]


@pytest.mark.parametrize("space", [Box(0, 5e6, (1,)), Box(100, np.inf, (1,))])
def test_actions_that_exploring_cannot_reach_are_reported(space):
    with pytest.warns(PPOWarning, match="explores only around 0"):
        fit(small_ppo(), small_data(partial(AnySpaces, Discrete(2), space), 1))


def test_huge_rewards_are_reported_only_for_a_plain_critic_and_unscaled_rewards():
    data = small_data(wrappers=[partial(TransformReward, func=lambda reward: 1e4 * reward)])
    with pytest.warns(PPOWarning, match="add ScaleRewards"):
        fit(small_ppo(agent=ActorCritic(value_head=None)), copy.deepcopy(data))
    with warnings.catch_warnings():
        warnings.simplefilter("error", PPOWarning)
        fit(small_ppo(), copy.deepcopy(data))
        fit(small_ppo(agent=ActorCritic(value_head=None), transforms=[ScaleRewards()]), data)


def test_unequal_choices_take_memory_as_their_sum_and_act_as_one_table_does():
    space = MultiDiscrete([2, 1000, 3, 1, 600, *[2] * 20], start=range(25))
    (entry,) = Spaces.from_gymnasium(Discrete(2), space).action
    grouped, padded = ActorCritic().make_head(entry), Categorical(entry)
    assert type(grouped) is GroupedCategorical and grouped.distribution_size < 2 * space.nvec.sum()
    outputs, mask = torch.randn(2, 4, padded.input_size), torch.rand(4, padded.input_size) < 0.9
    mask[:, np.cumsum(space.nvec) - 1] = True
    results = []
    for head in (grouped, padded):
        old, new = head(outputs[0], mask), head(outputs[1], mask)
        action = head.sample(old, None)
        scores = (head.log_prob(new, action), head.entropy(old), head.kl(old, new))
        results.append((head.to_environment(action), *scores))
    torch.testing.assert_close(*results)


def test_too_many_choices_are_refused_before_anything_is_made():
    data = small_data(partial(AnySpaces, Discrete(2), Discrete(10**9)), num_envs=1, rollout_steps=1)
    with pytest.raises(SettingError, match="1,000,000,000 choices"):
        small_ppo().build(data)
