import math
from functools import partial

import numpy as np
import pytest
import torch
from custom_agent import LinearAgent
from gymnasium.spaces import Box, Dict, Discrete
from helpers import batches, fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from toy_envs import AnySpaces, Risky, Toll

from ppo_lightning import (
    GAE,
    RND,
    TD0,
    TRPO,
    ClipRewards,
    Constraint,
    Linear,
    MonteCarlo,
    PPOError,
    ScaleRewards,
    Stream,
    Transform,
    ValueHead,
)
from ppo_lightning.batch import valid_steps
from ppo_lightning.testing import check_transform

TOLL = partial(small_data, Toll, signals=["cost"], rollout_steps=6)


class Bonus(Transform):
    def forward(self, batch, gamma):
        batch["bonus", "reward"] = batch["is_init"]
        return batch


def test_the_policy_sees_the_weighted_sum_of_advantages_each_with_its_own_discount():
    def first(normalize):
        cost = Stream(-2, estimator=GAE(0.5, 1), transforms=[ClipRewards(0.5)])
        bonus = Stream(10, estimator=MonteCarlo(baseline=False), value_loss=None)
        model = small_ppo(
            estimator=MonteCarlo(1, baseline=False),
            transforms=[Bonus()],
            streams={"cost": cost, "bonus": bonus},
            normalize_advantages=normalize,
        )
        return batches(model, TOLL(rollouts=1))[0], model.metrics

    batch, metrics = first(normalize=False)
    assert batch["cost", "value_target"][0].tolist() == [0.125, 0.25, 0.5, 0, 0, 0]
    assert batch["value_target"][0].tolist() == [6, 5, 4, 3, 2, 1]
    summed = torch.tensor([6 - 0.25 + 10, 5 - 0.5, 4 - 1, 3, 2, 1])
    assert_close(batch["advantage"][0], summed)
    assert_close(first(True)[0]["advantage"][0], (summed - summed.mean()) / summed.std(False))
    assert (metrics["cost/weight"], metrics["episode/cost"]) == (-2, 1)
    assert (
        metrics["bonus/reward"] == pytest.approx(1 / 6) and "bonus/value_loss/loss" not in metrics
    )


@pytest.mark.parametrize("algorithm", [small_ppo, TRPO])
def test_a_streams_value_learns_its_own_return(algorithm):
    cost = Stream(0, estimator=GAE(0.5, 1))
    model = algorithm(streams={"cost": cost}, learning_rate=0.01, update_epochs=20)
    last = batches(model, TOLL(rollouts=12))[-1]
    assert last["cost", "old_value"][0].tolist() == pytest.approx([0.25, 0.5, 1, 0, 0, 0], abs=0.15)
    assert model.metrics["cost/explained_variance"] > 0.9


def test_a_weight_follows_its_schedule():
    model = small_ppo(streams={"cost": Stream(-1)}, schedules={"cost/weight": Linear()})
    assert [row["cost/weight"] for row in fit(model, TOLL(rollouts=2))] == [-1, -0.5]


class Identity(ValueHead):
    def forward(self, features):
        return features


@pytest.mark.parametrize("filler", [False, True])
def test_a_return_that_is_not_episodic_runs_on_into_the_next_episode(filler):
    stream = Stream(estimator=TD0(1), value_head=Identity(), episodic=False)
    stream.name, ended = "own", torch.tensor([[False, True, False, False]])
    batch = TensorDict({"done": ended, "terminated": ended}, [1, 4])
    batch["valid"] = torch.tensor([[True, True, not filler, True]])
    stream.annotate(batch, (torch.tensor([[1.0, 2, 3, 4]]), torch.tensor([[2.0, 99, 4, 5]])))
    assert batch["own", "next_value"].tolist() == [[2, 4 if filler else 3, 4, 5]]
    assert not batch["own", "terminated"].any()


class Tip(Transform):
    """It pays on padding too, as RND does."""

    def forward(self, batch, gamma):
        return batch.set(("tip", "reward"), torch.ones(batch.batch_size))


@pytest.mark.parametrize("episodic", [True, False])
def test_a_stream_is_the_same_with_padding_between_episodes(episodic):
    def first(steps, **settings):
        tip = Stream(estimator=GAE(0.5, 1), transforms=[ScaleRewards()], episodic=episodic)
        model = small_ppo(transforms=[Tip()], streams={"tip": tip})
        data = small_data("Pendulum-v1", 1, env_kwargs={"max_episode_steps": 3}, **settings)
        data.rollout_steps, data.total_steps = steps, 1
        (batch,) = batches(model, data)
        targets = batch["tip", "value_target"][valid_steps(batch)]
        return targets, model.metrics["tip/scale_rewards/return_std"]

    assert_close(first(10, backend="vector"), first(8))


def multiplier_after(costs, ended=100, reward=1e9, **settings):
    constraint = Constraint(**{"limit": 10, "reaction": 0} | settings)
    constraint.name, ones = "cost", torch.ones(1, ended)
    constraint.unit.fill_(1)
    for cost in costs:
        steps = {"advantage": reward * ones, "cost": {"advantage": ones}, "episode_length": ones}
        constraint.weighted_advantage(TensorDict(steps, [1, ended]))
        constraint.adapt({"episode/cost": cost})
    return -float(constraint.weight)


def test_the_multiplier_moves_as_its_formula_says():
    assert multiplier_after([15]) == pytest.approx(math.exp(0.2 * 0.5))
    assert multiplier_after([1e9], ended=25) == pytest.approx(math.exp(0.2 * 0.5 * 3))
    assert multiplier_after([5]) == pytest.approx(math.exp(-0.2 * 0.5 / 2))
    assert multiplier_after([15, 15], reaction=2) == pytest.approx(math.exp(0.2 + 2 * 0.5))
    assert multiplier_after([10, 0]) == pytest.approx(math.exp(-0.2 / 2))
    assert multiplier_after([20] * 50, reward=1) == pytest.approx(math.exp(0.2 * 12))  # past 10
    assert multiplier_after([0, 10]) == multiplier_after([99], ended=0) == 1
    assert multiplier_after([1] * 200) == 0 < multiplier_after([1], limit=0, multiplier=0)


@given(st.lists(st.floats(0, 1e6), max_size=5), st.floats(0.01, 1e6), st.floats(0, 100))
def test_the_multiplier_is_never_negative_and_moves_toward_the_limit(costs, last, limit):
    before, after = (multiplier_after(seen, limit=limit) for seen in (costs, [*costs, last]))
    assert after >= 0 and (after - before) * (last - limit) >= 0


@pytest.mark.parametrize(("pay", "start"), [(1, 0), (10, 1), (1e-3, 1), (1e3, 1)])
def test_a_constraint_holds_the_cost_near_its_limit_from_a_start_that_is_far_off(pay, start):
    cost = Constraint(0.3, multiplier=start)
    model = small_ppo(streams={"cost": cost}, minibatch_size=128, learning_rate=3e-3)
    data = small_data(partial(Risky, pay), 90, num_envs=32, rollout_steps=4, signals=["cost"])
    rows = fit(model, data)
    assert np.mean([row["episode/cost"] for row in rows[45:]]) == pytest.approx(0.27, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"streams": {"risk": Stream()}}, r"'risk' has no reward; add --data.signals=\[risk\]"),
        ({"streams": {"risk": Constraint(1)}}, r"add --data.signals=\[risk\]"),
        ({"streams": {"reward": Stream()}}, "cannot be named 'reward'"),
        ({"streams": {"kl": Stream()}}, "cannot be named 'kl'"),
        ({"streams": {"cost": Stream(value_head=ValueHead(3))}}, "ValueHead.forward wrote"),
        ({"streams": {"cost": Constraint(1)}, "schedules": {"cost/weight": Linear()}}, "itself"),
        ({"streams": {"policy": Stream()}}, "cannot use the name 'policy'"),
        ({"streams": dict.fromkeys(["cost", "other"], Stream())}, "has a second name"),
        ({"streams": {"cost": Stream()}, "agent": LinearAgent()}, "this agent has none"),
        ({"extra_objectives": {"cost": Stream()}}, "which goes in streams"),
        ({"extra_objectives": {"bonus": RND()}}, "which goes in transforms"),
        ({"transforms": [RND(), RND()]}, "two transforms write the stream 'novelty'"),
    ],
)
def test_a_stream_that_cannot_work_is_refused(settings, message):
    env = "CartPole-v1" if "agent" in settings else Toll
    with pytest.raises(PPOError, match=message):
        fit(small_ppo(**settings), small_data(env, signals=["cost"]))


def test_rnd_finds_what_it_has_seen_less_novel_and_leaves_its_target_alone():
    model, data = small_ppo(transforms=[RND()], update_epochs=20), small_data(Toll, rollouts=4)
    model.build(data)
    (rnd,) = model.transforms
    target = torch.nn.utils.parameters_to_vector(rnd.target.parameters()).clone()
    rows = fit(model, data)
    assert rows[-1]["rnd/loss"] < rows[0]["rnd/loss"] / 10
    assert target.equal(torch.nn.utils.parameters_to_vector(rnd.target.parameters()))
    seen, unseen = rnd.novelty(TensorDict({"next_observation": torch.tensor([[3.0], [12]])}, [2]))
    assert unseen > 20 * seen


def test_rnd_sees_every_next_picture_and_a_stream_of_the_users_replaces_its_own():
    space = Dict(picture=Box(0, 255, (36, 36, 1), np.uint8), code=Discrete(3))
    data = small_data(partial(AnySpaces, space, Discrete(2)), rollouts=1)
    check_transform(RND(), data)
    model = small_ppo(transforms=[RND()], streams={"novelty": Stream(7)})
    (batch,) = batches(model, data)
    now, following = batch["observation", "picture"], batch["next_observation", "picture"]
    goes_on = ~batch["done"][:, :-1]
    assert following[:, :-1][goes_on].equal(now[:, 1:][goes_on])
    assert not following[:, :-1][~goes_on].equal(now[:, 1:][~goes_on])
    assert model.metrics["novelty/weight"] == 7 and batch["novelty", "reward"].std(
        False
    ) == pytest.approx(1)
