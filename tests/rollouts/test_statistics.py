"""Wrappers that learn statistics: a policy cannot do without them, and they hide the score."""

from contextlib import closing
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import NormalizeObservation, NormalizeReward
from helpers import collect, fit, small_data, small_ppo
from torchrl.envs import GymEnv, ObservationNorm, SerialEnv, VecNormV2
from toy_envs import Counter

from ppo_lightning import PeriodicEvaluation, load_policy
from ppo_lightning.errors import PPOWarning, SettingError
from ppo_lightning.workflows.evaluate import evaluate

NEAR_300 = partial(Counter, [3], offset=300)


class Centred(gym.ObservationWrapper):
    def __init__(self, env, rate=0.1, size=1):
        super().__init__(env)
        self.mean, self.rate = np.zeros(size, np.float32), rate

    def observation(self, observation):
        self.mean += self.rate * (observation - self.mean)
        return observation - self.mean


class Averaged(Centred):
    count = 0

    def observation(self, observation):
        self.count += 1
        self.rate = 1 / self.count
        return super().observation(observation)


def vec_norm(key="observation"):
    return GymEnv("Pendulum-v1").append_transform(VecNormV2(in_keys=[key]))


def measured_anew():
    norm = ObservationNorm(in_keys=["observation"])
    env = GymEnv("Pendulum-v1").append_transform(norm)
    norm.init_stats(4)
    return env


def group(wrapper, kind=SyncVectorEnv, **settings):
    return kind([lambda: wrapper(NEAR_300())] * 2, **settings)


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (NEAR_300, {"wrappers": ["NormalizeObservation"]}),
        (NEAR_300, {"wrappers": [Centred], "num_envs": 1}),
        (lambda: Averaged(gym.make("MountainCar-v0"), size=2), {}),
        (lambda: NormalizeObservation(NEAR_300()), {"backend": "async"}),
        ("CartPole-v1", {"wrappers": ["NormalizeObservation"], "backend": "vector"}),
        ("CartPole-v1", {"wrappers": ["NormalizeObservation"], "backend": "torchrl"}),
        (partial(group, Centred), {"backend": "vector"}),
        (vec_norm, {"backend": "torchrl"}),
        (lambda: SerialEnv(2, vec_norm), {"backend": "torchrl"}),
        (measured_anew, {"backend": "torchrl"}),
    ],
)
def test_statistics_of_observations_are_refused(env, settings):
    with pytest.raises(SettingError, match="the agent normalises observations itself"):
        collect(small_data(env, **settings))


def test_they_are_found_in_other_processes_too():
    env = group(NormalizeObservation, AsyncVectorEnv, context="fork")
    with closing(env):
        with pytest.raises(SettingError, match="the agent normalises observations itself"):
            collect(small_data(env))
        env.set_attr("update_running_mean", False)
        assert collect(small_data(env))["observation"].min() > 299


def test_statistics_that_are_fixed_pass():
    data = small_data(NEAR_300, wrappers=[partial(Centred, rate=0)])
    assert collect(data)["observation"].min() == 300


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        (NEAR_300, {"wrappers": ["NormalizeReward"]}),
        (lambda: NormalizeReward(NEAR_300()), {"wrappers": ["ClipAction"]}),
        (
            lambda: gym.wrappers.vector.NormalizeReward(SyncVectorEnv([NEAR_300] * 2)),
            {"backend": "vector"},
        ),
        (
            "toy_envs:Counter-v0",
            {"wrappers": ["NormalizeReward"], "backend": "torchrl", "env_kwargs": {"lengths": [3]}},
        ),
    ],
)
def test_returns_are_taken_beneath_statistics_of_rewards(env, settings):
    batch = collect(small_data(env, **settings))
    assert batch["episode_return"].unique().tolist() == [0, 3]
    assert len(batch["reward"].unique()) > 5


@pytest.mark.parametrize(
    ("env", "backend"),
    [(partial(group, NormalizeReward), "vector"), (partial(vec_norm, "reward"), "torchrl")],
)
def test_where_they_cannot_be_the_transform_is_named(env, backend):
    with pytest.raises(SettingError, match="use the transform ScaleRewards"):
        collect(small_data(env, backend=backend))


def test_only_a_run_from_before_the_check_goes_on_with_such_a_wrapper():
    data = partial(small_data, "toy_envs:Counter-v0", wrappers=["NormalizeObservation"])
    model = small_ppo()
    fit(model, small_data("toy_envs:Counter-v0", rollouts=1))
    model.trainer.save_checkpoint("new.ckpt")
    with pytest.raises(SettingError):
        fit(small_ppo(), data(), ckpt_path="new.ckpt")

    stored = torch.load("new.ckpt", weights_only=True)
    del stored["GymRollouts"]
    torch.save(stored, "old.ckpt")
    for rollouts in (2, 3):
        model = small_ppo()
        with pytest.warns(PPOWarning, match="A new run would be refused"):
            fit(model, data(rollouts), ckpt_path="old.ckpt")
        model.trainer.save_checkpoint("old.ckpt")
    with pytest.warns(PPOWarning, match="learns statistics"):
        assert evaluate("old.ckpt", episodes=2)["returns"] == [2, 3]
    with pytest.warns(PPOWarning, match="did not save NormalizeObservation's statistics"):
        load_policy("old.ckpt")


def test_torchrl_does_not_drop_a_mask_or_share_an_environment_in_silence():
    with pytest.raises(SettingError, match="TorchRL drops the action mask"):
        collect(small_data("toy_envs:Masked-v0", backend="torchrl"))
    env = GymEnv("Pendulum-v1")
    env.close = lambda **_: None
    with pytest.raises(SettingError, match="the training environment again"):
        data = small_data(lambda: env, backend="torchrl", num_envs=1)
        fit(small_ppo(), data, [PeriodicEvaluation(1)])
