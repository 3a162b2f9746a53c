"""What an environment gives, against what it declared."""

import array
import enum
from dataclasses import dataclass
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from helpers import cli, collect, fit, small_data, small_ppo
from lightning.pytorch import Callback, Trainer
from toy_envs import AnySpaces, Side

from ppo_lightning import Spaces, load_policy, run_folder
from ppo_lightning.errors import PPOError, PPOWarning, SettingError, SimulatorError
from ppo_lightning.workflows.evaluate import evaluate


class Gives(gym.Env):
    """Its third step gives what the test says."""

    action_space = Discrete(2)

    def __init__(self, space, observation, reward=1.0, terminated=False, truncated=False):
        self.observation_space, self.third = space, (observation, reward, terminated, truncated, {})

    def reset(self, *, seed=None, options=None):
        self.steps, self.usual = 0, self.observation_space.sample()
        return self.usual, {}

    def step(self, action):
        self.steps += 1
        return self.third if self.steps == 3 else (self.usual, 0.0, False, False, {})


def rollout(*args, **kwargs):
    return collect(small_data(partial(Gives, *args, **kwargs), num_envs=1))[0]


@pytest.mark.parametrize(
    ("space", "value", "named"),
    [
        (Discrete(3), 3, "gave 3 in 'observation' at its step 3, outside"),
        (Discrete(3, start=1), 0, "outside"),
        (Discrete(3), np.nan, "nan does not fit"),
        (Discrete(3), 1.5, "1.5 does not fit"),
        (MultiDiscrete([2, 5]), np.array([2, 2]), "outside"),
        (MultiBinary(2), np.array([0.0, 0.5]), "0.5 does not fit"),
        (Box(0, 255, (2,), np.uint8), np.array([1, 256]), "256 does not fit"),
        (Box(0, 255, (2,), np.uint8), np.float32([0.2, 0.7]), "declare a Box of floats"),
        (Box(0, 1, (3,)), 0.5, r"shape \[\] does not fit"),
        (Box(0, 1, (2, 3)), np.zeros(3), r"shape \[3\]"),
        (Box(0, 1, (2, 3)), np.zeros((3, 2)), r"shape \[3, 2\]"),
        (Box(0, 1, (1,)), np.array([1j]), "not real numbers"),
        (Box(0, 1, (1,)), ["1"], "not real numbers"),
        (Box(0, 1, (1,)), None, "only a terminated step"),
        (Dict(a=Box(0, 1, (2,))), {"a": 1.0}, r"does not fit \(a: Box"),
    ],
)
def test_a_value_that_its_space_would_change_is_reported(space, value, named):
    with pytest.raises(SimulatorError, match=named):
        rollout(space, value)


@pytest.mark.parametrize(
    "value",
    [
        [0.5, 1],
        np.float64([[0.5, 1]]),
        np.array([0.5, 1], object),
        array.array("d", [0.5, 1]),
        torch.tensor([0.5, 1], requires_grad=True),
        torch.tensor([0.5, 1], dtype=torch.bfloat16),
        [torch.tensor(0.5), torch.tensor(1.0)],
    ],
)
def test_any_kind_of_array_trains_and_can_be_given_to_predict(value):
    assert rollout(Box(0, 1, (2,)), value)["observation"][3].tolist() == [0.5, 1]
    model = small_ppo(update_epochs=1)
    fit(model, small_data(partial(Gives, Box(0, 1, (2,)), value, truncated=True), rollouts=1))
    model.trainer.save_checkpoint("saved.ckpt")
    policy = load_policy("saved.ckpt")
    assert policy.predict(value) == policy.predict(np.float32([0.5, 1]))


def test_a_terminated_step_needs_no_observation_and_a_truncated_one_does():
    for space, value in ((Dict(a=Discrete(2)), None), (Discrete(2), 2)):
        assert rollout(space, value, terminated=True)["terminated"].sum() == 5
        with pytest.raises(SimulatorError):
            rollout(space, value, truncated=True)


def test_a_reward_is_one_number_in_any_shape():
    for reward in (np.array([2.0]), [2], torch.tensor([[2.0]])):
        assert rollout(Discrete(2), 0, reward)["reward"][2] == 2
    with pytest.raises(SimulatorError, match="reward must be one number"):
        rollout(Discrete(2), 0, np.ones(2))


@pytest.mark.parametrize(
    ("method", "result", "named"),
    [
        ("step", (np.zeros(2), 0, False, {}), "terminated, truncated, info"),
        ("reset", np.zeros(2), r"must return \(observation, info\)"),
    ],
)
def test_the_older_gyms_conventions_are_named(method, result, named):
    def make():
        env = AnySpaces(Box(0, 1, (2,)), Box(0, 1, (1,)))
        setattr(env, method, lambda *_, **__: result)
        return gym.wrappers.TimeLimit(env, 5)

    with pytest.raises(PPOError, match=named):
        collect(small_data(make))


def test_a_video_of_an_environment_that_draws_nothing_is_refused(monkeypatch):
    assert cli("fit", "--data.total_steps=1", "--data.rollout_steps=8", "--run_dir=run") == 0
    monkeypatch.setattr("gymnasium.envs.classic_control.CartPoleEnv.render", lambda _: None)
    with pytest.raises(PPOError, match="render gave none"):
        evaluate("run", episodes=1, video="first.mp4")


def test_keys_that_no_other_program_can_import_still_load():
    Local = enum.Enum("Local", "A B")

    @dataclass(frozen=True)
    class Joint:
        number: int

    space = Dict([(Local.A, Discrete(2)), (Joint(1), Discrete(3, start=5))])
    model = small_ppo(update_epochs=1)
    fit(model, small_data(partial(AnySpaces, space, space), rollouts=1))
    model.trainer.save_checkpoint("saved.ckpt")
    action = load_policy("saved.ckpt").predict(space.sample(), action_mask={Joint(1): [0, 0, 1]})
    assert action[Local.A] in (0, 1) and action[Joint(1)] == 7


def test_a_key_in_a_checkpoint_imports_nothing(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "planted.py").write_text("raise SystemExit")
    plain = Spaces.from_gymnasium(Dict({Side.LEFT: Discrete(2)}), Discrete(2)).to_plain()
    assert Spaces.from_plain(plain).observation[0].path == (Side.LEFT,)
    tag, text, _, *names = plain["observation"][0]["path"][0]
    plain["observation"][0]["path"] = [(tag, text, "planted", *names)]
    assert Spaces.from_plain(plain).observation[0].pick({Side.LEFT: 1}) == 1


class SavesAnObject(Callback):
    def on_save_checkpoint(self, trainer, pl_module, checkpoint):
        checkpoint["mine"] = range(3)


def test_a_checkpoint_that_could_not_be_read_is_reported():
    for config, expectation in (
        (None, pytest.warns(PPOWarning, match="holds builtins.range")),
        ("{}", pytest.raises(SettingError, match=r"holds builtins\.range")),
    ):
        folder = run_folder(str(config), callbacks=[SavesAnObject()], config=config, report=False)
        with expectation:
            Trainer(**folder).fit(small_ppo(), small_data(rollouts=1))
