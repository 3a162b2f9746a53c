"""TorchRL's modules in, and a trained policy out."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from helpers import SMALL, assert_same_run, cli, collect, fit, small_data, small_ppo
from tensordict import TensorDict
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torch.distributions import Categorical, Normal
from torchrl import modules, objectives
from torchrl.collectors import Collector
from torchrl.envs import (
    ExplorationType,
    GymWrapper,
    InitTracker,
    RewardScaling,
    SerialEnv,
    set_exploration_type,
)
from torchrl.modules import ProbabilisticActor, ValueOperator
from toy_envs import AnySpaces, Masked, Match

from ppo_lightning import PPO, TRPO, ActorCritic, Cloning, Policy, TorchRLAgent, load_policy
from ppo_lightning.errors import SettingError
from ppo_lightning.testing import check_agent

pytestmark = pytest.mark.filterwarnings("ignore:An argument of TorchRLAgent")
SEEN = Box(-1, 1, (2,)), [np.float32([1, 0]), np.float32([0, 1])]


def choosing(distribution, choices=2, reads="observation"):
    logits = TensorDictModule(nn.LazyLinear(choices), [reads], ["logits"])
    keys = {"logits": "logits"}
    if distribution is modules.MaskedCategorical:
        keys["mask"] = "action_mask"
    return ProbabilisticActor(logits, in_keys=keys, distribution_class=distribution)


def steering(distribution, size=1):
    layers = nn.Sequential(nn.LazyLinear(2 * size), NormalParamExtractor())
    outputs = TensorDictModule(layers, ["observation"], ["loc", "scale"])
    return ProbabilisticActor(outputs, in_keys=["loc", "scale"], distribution_class=distribution)


def critic(reads="observation"):
    return ValueOperator(nn.LazyLinear(1), [reads])


@pytest.mark.parametrize(
    "distribution",
    [Categorical, modules.OneHotCategorical, modules.TanhNormal, modules.IndependentNormal, Normal],
)
def test_the_users_own_actor_learns(distribution):
    if issubclass(distribution, Categorical):
        actor, space, targets = choosing(distribution), Discrete(2, start=5), [5, 6]
    else:
        actor, space = steering(distribution, 2), Box(-1, 1, (2,))
        targets = [np.float32([1, -1]), np.float32([-1, 1])]
    data = small_data(lambda: Match(*SEEN, space, targets), rollouts=12, num_envs=8)
    agent = TorchRLAgent(actor, critic())
    history = fit(small_ppo(agent=agent, learning_rate=0.03, minibatch_size=64), data)
    assert agent.policy is actor
    assert history[-1]["episode/return"] > 0.6 > history[0]["episode/return"]
    assert max(row["policy/first_ratio_error"] for row in history) < 1e-4
    assert min(data.evaluate(agent, episodes=4, seed=0)) > 0.8


@pytest.mark.parametrize(
    "distribution", [modules.OneHotCategorical, modules.TanhNormal, modules.TruncatedNormal]
)
def test_scores_are_those_of_torchrls_own_loss(distribution):
    discrete = distribution is modules.OneHotCategorical
    actor = choosing(distribution) if discrete else steering(distribution)
    agent = TorchRLAgent(actor, critic())
    data = small_data("CartPole-v1" if discrete else "Pendulum-v1")
    with torch.no_grad():
        batch = agent.annotate(collect(data, agent)).reshape(-1)
        for parameter in actor.parameters():
            parameter += 0.03 * torch.randn_like(parameter)
    check_agent(agent, data)
    batch["advantage"], batch["value_target"] = torch.randn(2, len(batch))
    scored = agent(batch)
    theirs = batch.select("observation", "action").set("action_log_prob", batch["old_log_prob"])
    theirs.update({key: batch[key][:, None] for key in ("advantage", "value_target")})
    losses = objectives.ClipPPOLoss(actor, agent.critic, clip_epsilon=0.2)(theirs)
    ours = small_ppo().policy_loss(scored)["loss"].mean()
    torch.testing.assert_close(ours, losses["loss_objective"], atol=1e-5, rtol=1e-4)
    assert 0 < scored["kl"].mean() < 1


def test_masks_and_nested_observations_reach_the_actor():
    agent = TorchRLAgent(choosing(modules.MaskedCategorical, 4, reads="x"), critic("x"))
    history = fit(small_ppo(agent=agent), small_data(lambda: Masked("observation")))
    assert 0 < history[-1]["policy/entropy"] <= np.log(2)


def test_a_shared_trunk_belongs_to_the_actor():
    trunk = TensorDictModule(nn.Linear(4, 8), ["observation"], ["hidden"])
    value = critic("hidden")
    both = modules.ActorValueOperator(trunk, choosing(Categorical, reads="hidden"), value)
    agent = TorchRLAgent(both.get_policy_operator(), both.get_value_operator())
    assert fit(TRPO(agent=agent), small_data())[-1]["policy/kl"] <= 0.01
    assert set(agent.critic_parameters()) == set(value.parameters())


def test_from_the_command_line_it_resumes_exactly_and_is_evaluated(capsys):
    flags = ["fit", *SMALL, "--data.total_steps=128", "--eval_every=64", "--eval_episodes=1"]
    flags += ["--model.agent=TorchRLAgent", "--model.agent.actor=torchrl_modules.Actor"]
    flags += ["--model.agent.critic=torchrl_modules.Critic", "--report=false"]
    assert cli(*flags, "--run_dir=whole") == 0
    assert cli(*flags, "--run_dir=halves", "--trainer.max_epochs=2") == 0
    assert cli("fit", "--run_dir=halves", "--resume=auto", "--trainer.max_epochs=-1") == 0
    assert_same_run("whole", "halves")
    assert cli("evaluate", "whole", "--episodes=2") == 0
    assert "Mean return" in capsys.readouterr().out
    assert load_policy("whole").predict([0, 0, 0, 0]) in (0, 1)


@pytest.mark.parametrize(
    ("make", "env", "message"),
    [
        (lambda: (nn.Linear(4, 2), critic()), "CartPole-v1", "the actor is a Linear"),
        (lambda: (critic(), critic()), "CartPole-v1", "has no distribution"),
        (lambda: (choosing(Categorical),), "CartPole-v1", "needs a critic"),
        (lambda: (choosing(Categorical, reads="x"), critic()), "CartPole-v1", r"reads \['x'\]"),
        (lambda: (choosing(Categorical, 3), critic()), "CartPole-v1", "does not fit"),
        (lambda: (steering(Normal), critic()), "CartPole-v1", "does not fit"),
        (lambda: (choosing(Categorical), critic()), "Pendulum-v1", "does not fit"),
        (lambda: (choosing(Categorical, 4), critic()), Masked, "does not read 'action_mask'"),
        (lambda: (choosing(Categorical), ValueOperator(nn.Linear(9, 1))), "CartPole-v1", "fail"),
    ],
)
def test_modules_that_do_not_fit_are_refused(make, env, message):
    with pytest.raises(SettingError, match=message):
        PPO(agent=TorchRLAgent(*make())).build(small_data(env))


@pytest.mark.parametrize(
    ("slot", "make", "remedy"),
    [
        (
            "estimator",
            lambda: objectives.value.GAE(gamma=0.9, lmbda=0.9, value_network=None),
            "GAE",
        ),
        ("policy_loss", lambda: objectives.ClipPPOLoss(*built_modules()), "ClipLoss"),
        ("transforms", lambda: [RewardScaling(0, 2)], "TransformedEnv"),
        ("agent", lambda: choosing(Categorical), "TorchRLAgent"),
    ],
)
def test_torchrls_parts_in_our_slots_are_answered_with_what_to_use(slot, make, remedy):
    with pytest.raises(SettingError, match=f"TorchRL's .*{remedy}"):
        PPO(**{slot: make()})


def built_modules():
    agent = TorchRLAgent(choosing(Categorical), critic())
    agent.build(small_data().spaces, critic=True)
    return agent.policy, agent.critic


def untrained(make, **settings):
    agent, spaces = ActorCritic(orthogonal_init=False, **settings), small_data(make).spaces
    agent.build(spaces, critic=False)
    return Policy(agent, spaces)


@pytest.mark.parametrize("by_index", [False, True])
@pytest.mark.parametrize(
    "make",
    [
        lambda: gym.make("Pendulum-v1"),
        lambda: gym.make("CartPole-v1"),
        lambda: Masked("observation"),
        lambda: AnySpaces(Discrete(5), MultiDiscrete([2, 3])),
        lambda: AnySpaces(Box(-1, 1, (2,), np.float64), Box(-1, 1, (2,), np.float64)),
    ],
)
def test_a_rollout_takes_the_actions_that_predict_gives(make, by_index):
    policy, seen = untrained(make), []

    class Compares(gym.Wrapper):
        def reset(self, **kwargs):
            self.latest, info = super().reset(**kwargs)
            return self.latest, info

        def step(self, action):
            seen.append((np.array(action), policy.predict(self.latest)))
            self.latest, *rest = super().step(action)
            return self.latest, *rest

    env = GymWrapper(Compares(make()), categorical_action_encoding=by_index)
    module = policy.to_torchrl(env)
    assert isinstance(module, TensorDictModule)
    env.rollout(12, module, break_when_any_done=False)
    assert len(seen) == 12
    for taken, predicted in seen:
        np.testing.assert_allclose(taken, predicted, atol=1e-6)


def test_memory_is_carried_and_cleared_in_a_batch_of_environments():
    def make():
        return gym.make("Pendulum-v1", max_episode_steps=4)

    policy, env = untrained(make, memory="gru"), SerialEnv(2, lambda: GymWrapper(make()))
    with pytest.raises(SettingError, match="InitTracker"):
        policy.to_torchrl(env)
    env = env.append_transform(InitTracker())
    module = policy.to_torchrl(env)
    rolled = env.rollout(10, module, break_when_any_done=False)
    collected = next(iter(Collector(env, module, frames_per_batch=20, exploration_type="mode")))
    for step in (*rolled[1], *collected[0]):
        if step["is_init"]:
            policy.reset()
        predicted = policy.predict(step["observation"].numpy())
        np.testing.assert_allclose(step["action"].detach(), predicted, atol=1e-6)

    start = env.reset()
    with set_exploration_type(ExplorationType.RANDOM):
        assert not torch.equal(module(start.clone())["action"], module(start.clone())["action"])
    with pytest.raises(SettingError, match="the policy needs"):
        policy.to_torchrl(GymWrapper(gym.make("CartPole-v1")))


@pytest.mark.parametrize("distribution", [modules.OneHotCategorical, modules.TanhNormal])
def test_recorded_actions_are_scored_in_the_actors_own_form(distribution):
    if distribution is modules.TanhNormal:  # which has no density on its bounds
        actor, space, action, sample = steering(distribution), Box(-1, 1, (1,)), 1.0, [0.999]
    else:
        actor, space, action, sample = choosing(distribution), Discrete(2, start=5), 6, [0, 1]
    np.savez("one.npz", observations=[SEEN[1][0]], actions=[action])
    agent = TorchRLAgent(actor, critic())
    model = small_ppo(agent=agent, transforms=[Cloning("one.npz")], learning_rate=0)
    (row,) = fit(model, small_data(lambda: AnySpaces(SEEN[0], space), rollouts=1))
    given = actor.get_dist(TensorDict(observation=torch.tensor(SEEN[1][0])))
    assert row["cloning/log_prob"] == pytest.approx(
        given.log_prob(torch.tensor(sample)).item(), 1e-3
    )


def test_an_actor_whose_entropy_is_sampled_compiles(traced_only):
    model = small_ppo(agent=TorchRLAgent(steering(modules.TanhNormal), critic()), compile=True)
    (row,) = fit(model, small_data("Pendulum-v1", rollouts=1))
    assert model.update.description == "compiled step" and row["policy/first_ratio_error"] < 1e-4
