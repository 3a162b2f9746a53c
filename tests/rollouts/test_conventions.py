"""Vector environments whose conventions differ, are not declared, or lose something."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_envs import InTensors, LikeIsaacLab, LikeMjlab
from gymnasium.spaces import Discrete
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from helpers import collect, fit, small_data, small_ppo
from toy_envs import Counter, Masked

from ppo_lightning import GymRollouts, PeriodicEvaluation
from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import PPOWarning, SettingError
from ppo_lightning.runtime.recorded import arguments_of

NEXT, SAME, DISABLED = AutoresetMode
FORKED = partial(AsyncVectorEnv, context="fork")


class Hinge(Counter):
    """``max(0, x)`` is the integer 0 on odd steps, or on even ones. An episode costs 1.5."""

    def __init__(self, phase=None):
        super().__init__(lengths=[4], truncate=True)
        self.phase = phase

    def reset(self, *, seed=None, options=None):
        self.phase = seed % 2 if self.phase is None else self.phase
        return super().reset(seed=seed)[0], {"cost": 0}

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"cost": max(0, 0.75 if self.count % 2 == self.phase else -1)}


gym.register("Hinge-v0", entry_point=Hinge)


def hinges(mode, kind=SyncVectorEnv):
    return kind([partial(Hinge, 0), partial(Hinge, 1)], autoreset_mode=mode)


def assert_whole(data):
    batch = collect(data)
    assert batch["episode_signals", "cost"][batch["done"]].unique().tolist() == [1.5]
    assert batch["next_observation"][batch["done"]].unique().tolist() == [4]


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_group_loses_neither_fractions_nor_final_observations(mode):
    env = hinges(mode)
    assert_whole(small_data(env, signals=["cost"]))
    assert [type(own) for own in env.envs] == [Hinge, Hinge]


def test_nor_does_a_group_in_other_processes_that_is_made_from_an_id():
    made = {"vectorization_mode": "async"}
    made["vector_kwargs"] = {"autoreset_mode": SAME, "context": "fork"}
    assert_whole(small_data("Hinge-v0", backend="vector", env_kwargs=made, signals=["cost"]))


@pytest.mark.parametrize(
    ("mode", "signals", "message"),
    [(NEXT, ["cost"], r"such as 0\.75, .* cut some to int"), (SAME, [], "reset has written over")],
)
def test_what_a_ready_group_in_other_processes_has_lost_is_refused(mode, signals, message):
    env = hinges(mode, FORKED)
    try:
        with pytest.raises(SettingError, match=message):
            collect(small_data(env, signals=signals))
    finally:
        env.close()


def test_a_ready_environments_own_size_is_the_setting_that_is_recorded():
    assert arguments_of(GymRollouts(hinges(NEXT)))["num_envs"] == 2


class NoLastMask(Masked):
    def step(self, action):
        observation, reward, ended, truncated, info = super().step(action)
        return observation, reward, ended, truncated, {} if ended else info


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_last_step_needs_no_mask_when_all_rows_end_together(mode):
    batch = collect(small_data(SyncVectorEnv([NoLastMask] * 2, autoreset_mode=mode)))
    assert batch["action_mask"][valid_steps(batch)].sum(-1).unique().tolist() == [2]


class Undeclared(VectorEnv):
    def __init__(self, mode, pay=1, gives_final=False, truncate=False):
        self.inner = SyncVectorEnv([partial(Counter, [3], truncate)] * 2, autoreset_mode=mode)
        self.metadata, self.num_envs, self.pay, self.gives_final = {}, 2, pay, gives_final
        self.single_observation_space = Counter.observation_space
        self.single_action_space = Counter.action_space

    def reset(self, **settings):
        return self.inner.reset(**settings)

    def step(self, actions):
        observation, reward, *ended, _ = self.inner.step(actions)
        info = {"final_obs": np.full((2, 1), 3.0)} if self.gives_final else {}
        return observation, self.pay * reward, *ended, info


@pytest.mark.parametrize("env", [partial(Undeclared, NEXT), partial(Undeclared, SAME, 0, True)])
def test_an_undeclared_mode_is_read_from_the_steps(env):
    row = collect(small_data(env()))[0]
    row = row[valid_steps(row)][:6]
    assert row["observation"][:, 0].tolist() == [0, 1, 2] * 2
    assert row["next_observation"][:, 0].tolist() == [1, 2, 3] * 2


@pytest.mark.parametrize(("mode", "pay"), [(SAME, 1), (SAME, 0), (NEXT, 0)])
def test_an_undeclared_mode_that_the_steps_leave_open_is_refused(mode, pay):
    with pytest.raises(SettingError, match=r'set its metadata\["autoreset_mode"\]'):
        collect(small_data(Undeclared(mode, pay)))


@pytest.mark.parametrize("pay", [0, 1])
def test_tensors_are_taken_to_reset_in_the_same_step_unless_the_steps_say_otherwise(pay):
    row = collect(small_data(InTensors(Undeclared(SAME, pay)), rollout_steps=6))[0]
    assert row["observation"][:, 0].tolist() == [0, 1, 2] * 2
    with pytest.raises(SettingError, match="autoreset_mode"):
        collect(small_data(InTensors(Undeclared(NEXT))))


def test_a_time_limit_needs_a_final_observation_or_the_wrapper_that_stands_in():
    env = Undeclared(SAME, truncate=True)
    env.metadata["autoreset_mode"] = SAME
    with pytest.raises(SettingError, match="LastSeenAsFinal") as refusal:
        collect(small_data(env))
    wrapper = str(refusal.value).split()[-1]
    batch = collect(small_data(env, rollout_steps=6, wrappers=[wrapper]))
    assert batch["next_observation"][1, :, 0].tolist() == [1, 2, 2, 1, 2, 2]


def test_a_simulator_in_tensors_that_has_no_final_observation_trains_and_says_so_once():
    older = LikeIsaacLab()
    del older.cfg.compute_final_obs
    with pytest.warns(PPOWarning, match="no final observation") as said:
        batch = collect(small_data(older, rollout_steps=3), rollouts=2)
    assert len(said) == 1
    assert batch["next_observation", "policy"][1, :, 0].tolist() == [1, 2, 2, 1, 2, 2]


@pytest.mark.parametrize("simulator", [LikeIsaacLab, LikeMjlab])
def test_a_finite_horizon_terminates_and_the_config_stays_as_it_was(simulator):
    env = simulator(is_finite_horizon=True)
    config = dict(vars(env.cfg))
    assert collect(small_data(env, rollout_steps=6))["terminated"].sum(1).tolist() == [3, 2]
    assert vars(env.cfg) == config


def test_isaac_lab_takes_a_discrete_action_as_a_column():
    env = LikeIsaacLab()  # which asserts the shape
    env.single_action_space = Discrete(3)
    assert collect(small_data(env))["action"].unique().tolist() == [0, 1, 2]


class Tenfold(gym.ObservationWrapper):
    def observation(self, observation):
        return {"policy": 10 * observation["policy"]}


@pytest.mark.parametrize("simulator", [LikeIsaacLab, LikeMjlab])
def test_either_kind_of_wrapper_fits_and_the_score_stays_raw(simulator):
    halved = {"class_path": "TransformReward", "init_args": {"func": lambda reward: reward / 2}}
    wrappers = [f"{__name__}.Tenfold", halved, "ClipAction"]
    row = collect(small_data(simulator(), rollout_steps=3, wrappers=wrappers))[1]
    assert row["next_observation", "policy"][:, 0].tolist() == [10, 20, 30]
    assert row["reward"].tolist() == [0.5] * 3 and row["episode_return"][2] == 3


def test_isaac_lab_is_never_asked_for_a_second_simulator():
    made = []

    def make(num_envs):
        made.append(LikeIsaacLab(num_envs))
        return made[-1]

    with pytest.raises(SettingError, match=r"one simulator in a process.*trainer\.test"):
        fit(small_ppo(), small_data(make, backend="vector"), [PeriodicEvaluation(1)])
    assert len(made) == 1


class LikeSuperSuit(VectorEnv):
    """One row's spaces, a list of infos, and the reset's info written over the last step's."""

    num_envs, metadata = 2, {}
    observation_space, action_space = Counter.observation_space, Counter.action_space

    def __init__(self, first_info=()):
        self.first_info = dict(first_info)

    def reset(self, seed=None, options=None):
        self.count = 0
        return np.zeros((2, 1), np.float32), [self.first_info] * 2

    def step(self, actions):
        self.count += 1
        seen, ended = np.full((2, 1), self.count, np.float32), self.count == 3
        infos = [{}, {"cost": 0.5}]
        if ended:
            infos = [own | {"terminal_observation": seen[0]} | self.first_info for own in infos]
            seen = self.reset()[0]
        return seen, np.ones(2), np.zeros(2, np.uint8), np.full(2, ended, np.uint8), infos


def test_supersuits_conventions():
    batch = collect(small_data(LikeSuperSuit(), rollout_steps=4, signals=["cost"]))
    assert batch["next_observation"][..., 0].tolist() == [[1, 2, 3, 1]] * 2
    assert batch["episode_signals", "cost"][:, 2].tolist() == [0, 1.5]
    assert torch.equal(batch["episode_return"][:, 2], torch.tensor([3.0, 3.0]))
    with pytest.raises(SettingError, match="writes the reset's info"):
        collect(small_data(LikeSuperSuit({"cost": 0}), signals=["cost"]))
