from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import InTensors, LikeIsaacLab, LikeManiSkill, LikeMjlab
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from helpers import SMALL, cli, collect, fit, rows, small_data, small_ppo
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from toy_envs import AnySpaces, Counter, Masked

from ppo_lightning import ActorCritic, GymRollouts, PeriodicEvaluation, ScaleRewards
from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import SettingError, SimulatorError

MODES = list(AutoresetMode)
KEYS = ["observation", "next_observation", "reward", "terminated", "done", "is_init", "info"]
KEYS += ["episode_return", "episode_length"]


def vector(make, mode, num_envs=2, kind=SyncVectorEnv):
    return kind([make] * num_envs, autoreset_mode=mode)


@settings(max_examples=6, phases=[Phase.generate])
@given(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=2, max_size=2),
    st.booleans(),
    st.integers(1, 4),
)
def test_each_mode_gives_the_steps_that_single_environments_give(lengths, truncate, steps):
    def make(index):
        return Counter(lengths[index], truncate)

    options = {"rollout_steps": steps, "info_keys": ["success", "pair"]}
    expected = collect(small_data(make, **options), rollouts=12 // steps).select(*KEYS)
    for mode in MODES:
        env = SyncVectorEnv([partial(make, 0), partial(make, 1)], autoreset_mode=mode, copy=False)
        batch = collect(small_data(env, **options), rollouts=24 // steps)
        for row, wanted in zip(batch, expected, strict=True):
            real = row[valid_steps(row)].select(*KEYS)[:12]
            assert_close(real.to_dict(), wanted.to_dict(), equal_nan=True)


def test_filler_counts_nowhere():
    """Episodes of 1 step, so that every other step is filler, to which a wrapper gives a reward."""
    env = vector(partial(Counter, [1]), AutoresetMode.NEXT_STEP)
    env = gym.wrappers.vector.TransformReward(env, lambda reward: reward + 2)
    model = small_ppo(transforms=[ScaleRewards()])
    history = fit(model, small_data(env, rollouts=1))
    assert [row["env_steps"] for row in history] == [16, 32]
    assert (history[-1]["episode/return"], history[-1]["episode/length"]) == (3, 1)
    assert len(model.episodes.latest) == 32
    assert model.agent.normalizers[0].moments.mean == 0
    assert model.transforms[0].returns.mean == pytest.approx(3)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("source", ["observation", "info", "method"])
def test_masks_are_obeyed(source, mode):
    data = small_data(vector(partial(Masked, source), mode))
    batch = collect(data)
    batch = batch[valid_steps(batch)]
    assert data.spaces.mask_source == source and not batch["action_mask"].all(-1).any()
    assert batch["action_mask"].gather(-1, batch["action"][:, None]).all()


@pytest.mark.parametrize("mode", MODES)
def test_memory_starts_afresh_with_each_episode(mode):
    model = small_ppo(agent=ActorCritic(memory="gru", sequence_length=4))
    history = fit(model, small_data(vector(Counter, mode)))
    assert max(row["policy/first_ratio_error"] for row in history) < 1e-4


@pytest.mark.parametrize("simulator", [LikeIsaacLab, LikeManiSkill, LikeMjlab])
def test_simulators_in_tensors_give_their_final_observations(simulator):
    batch = collect(small_data(simulator(), rollout_steps=2, info_keys=["success"]), rollouts=3)
    seen, following = (
        batch[key, "policy"] if simulator is not LikeManiSkill else batch[key]
        for key in ("observation", "next_observation")
    )
    assert seen[..., 0].tolist() == [[0, 1, 0, 1, 0, 1], [0, 1, 2, 0, 1, 2]]
    assert_close(following, seen + 1)
    assert batch["episode_return"].tolist() == [[0, 2, 0, 2, 0, 2], [0, 0, 3, 0, 0, 3]]
    assert batch["terminated"].sum(1).tolist() == [3, 0] and batch["action"].abs().max() < 9
    if simulator is LikeManiSkill:
        assert batch["info", "success"].tolist() == batch["terminated"].float().tolist()


@pytest.mark.parametrize("mode", MODES)
def test_arrays_and_tensors_give_the_same_rollout(mode):
    batches = []
    for wrappers in ([], [InTensors]):
        torch.manual_seed(0)
        env = vector(partial(gym.make, "CartPole-v1"), mode)
        batches.append(collect(small_data(env, wrappers=wrappers), rollouts=3))
    assert batches[0]["done"].any()
    assert_close(batches[0].to_dict(), batches[1].to_dict(), rtol=0, atol=0)


def test_an_id_trains_with_wrappers_and_raw_returns_and_evaluates(capsys):
    clip = "{class_path: ClipReward, init_args: {max_reward: 0.25}}"
    flags = ["--data.backend=vector", f"--data.wrappers=[{clip}]", "--eval_every=64"]
    assert cli("fit", *SMALL, *flags, "--data.total_steps=96", "--run_dir=run") == 0
    last = rows("run")[-1]
    assert last["episode/return"] == last["episode/length"] and float(last["eval/return"]) > 7
    assert cli("evaluate", "run", "--episodes=3") == 0


def test_a_given_environment_brings_its_size_and_stays_open():
    env = vector(Counter, AutoresetMode.SAME_STEP, 3, partial(AsyncVectorEnv, context="fork"))
    model, data = small_ppo(), GymRollouts(env, rollout_steps=16, total_steps=48)
    try:
        assert fit(model, data)[-1]["env_steps"] == 48
        assert len(data.evaluate(model.agent, 4, seed=0)) == 4
        with pytest.raises(SettingError, match="a function that makes the VectorEnv"):
            fit(small_ppo(), data, [PeriodicEvaluation(1)])
    finally:
        env.close()


def test_a_simulator_that_opens_once_is_made_once():
    made = []

    def make(num_envs):
        made.append(LikeIsaacLab(num_envs))
        return made[-1]

    fit(small_ppo(), small_data(make, backend="vector", num_envs=3))
    assert [env.num_envs for env in made] == [3]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: small_data(LikeManiSkill(3)), "batch of 3"),
        (lambda: GymRollouts(LikeManiSkill(2), num_envs=8), "batch of 2"),
        (lambda: small_data(LikeManiSkill), "backend=vector"),
        (lambda: small_data(LikeIsaacLab), "backend=vector"),
        (lambda: small_data(Counter, backend="vector"), "needs a VectorEnv"),
        (lambda: small_data(LikeManiSkill(), backend="async"), "needs backend=vector"),
        (lambda: small_data(backend="vector", wrappers=["TimeLimit"]), "TimeLimit"),
    ],
)
def test_a_setting_that_does_not_fit_is_named(make, message):
    with pytest.raises(SettingError, match=message):
        collect(make())


@pytest.mark.parametrize("fault", ["reward", "observation"])
def test_a_number_that_is_not_finite_is_named(fault):
    env = vector(partial(Counter, [99], fault=fault), AutoresetMode.SAME_STEP)
    with pytest.raises(SimulatorError, match=rf"environment 0 gave .*{fault}' at its step 4[01]"):
        collect(small_data(env), rollouts=3)


def test_nested_actions_arrive_within_their_spaces():
    space = Dict(a=Tuple([Discrete(3, start=2), MultiBinary(2)]), b=Box(0, 1, (2, 2), np.float64))
    for mode in MODES:
        history = fit(small_ppo(), small_data(vector(partial(AnySpaces, space, space), mode)))
        assert history[-1]["policy/first_ratio_error"] < 1e-4
