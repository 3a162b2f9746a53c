"""A resume says "exactly" only when it is exact."""

import enum
import itertools
import logging
import random
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import fit, small_data, small_ppo
from lightning.pytorch import Callback


class Walker(gym.Env):
    """Subclasses say where the walker's place is kept."""

    observation_space, action_space = Box(-np.inf, np.inf, (1,)), Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.start()
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def start(self):
        pass

    def step(self, action):
        self.steps += 1
        seen = float(self.move(int(action)))
        return np.float32([seen]), seen, self.steps == 7, False, {}


def resumed(make, caplog, callbacks=list, **settings):
    """The line that a resume prints, and whether it ends as an unbroken run does."""
    models = [small_ppo(update_epochs=1)]
    fit(models[0], small_data(make(), 4, **settings), callbacks())
    for limits in ({"max_epochs": 2}, {"ckpt_path": "half.ckpt"}):
        models.append(small_ppo(update_epochs=1))
        if "ckpt_path" in limits:
            random.seed(5)  # what environments draw while they are made need not repeat
        with caplog.at_level(logging.INFO):
            fit(models[-1], small_data(make(), 4, **settings), callbacks(), **limits)
        models[-1].trainer.save_checkpoint("half.ckpt" if "max_epochs" in limits else "end.ckpt")
    (line,) = (line for line in caplog.messages if line.startswith("Resuming"))
    pairs = zip(models[0].parameters(), models[-1].parameters(), strict=True)
    return line, all(torch.equal(*pair) for pair in pairs)


EXACT = ("Resuming at 64 steps, exactly.", True)


@pytest.mark.parametrize("backend", ["sync", "async"])
@pytest.mark.parametrize("home", ["script", "function"])
def test_a_scripts_own_classes_and_markers_keep_their_identity(home, backend, caplog, monkeypatch):
    def make():  # new classes for each run, as in a new process
        Phase = enum.Enum("Phase", "UP DOWN", module="__main__")
        marker = object()
        if home == "script":
            monkeypatch.setattr(sys.modules["__main__"], "Phase", Phase, raising=False)

        class Phased(Walker):
            def start(self):
                self.phase, self.marker = Phase.UP, marker

            def move(self, action):
                return action + (self.phase is Phase.UP) + 2 * (self.marker is marker)

        return Phased

    assert resumed(make, caplog, backend=backend) == EXACT


class Viewed(Walker):
    def __init__(self, zeros, early):
        self.zeros, self.early = zeros, early
        self.cut()

    def cut(self):
        self.state = self.zeros((3, 4))
        self.place = self.state.T[1:, 2]

    def start(self):
        if not self.early:
            self.cut()

    def move(self, action):
        self.state += action
        return self.place.sum()


@pytest.mark.parametrize("early", [True, False])
@pytest.mark.parametrize("zeros", [np.zeros, torch.zeros, lambda shape: np.zeros(shape, order="F")])
def test_a_view_stays_a_view(zeros, early, caplog):
    assert resumed(lambda: lambda: Viewed(zeros, early), caplog) == EXACT


class Windy(gym.Wrapper):
    def __init__(self, env):
        super().__init__(env)
        self.early = env.unwrapped.data.body(1)

    def reset(self, **kwargs):
        model = self.unwrapped.model
        model.opt.wind[0], model.opt.density = random.uniform(-9, 9), random.uniform(1, 9)
        self.late = self.unwrapped.data.xpos[2]
        return self.env.reset(**kwargs)

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        return observation, reward + self.late[2] + self.early.xpos[2], *rest


def test_a_changed_mujoco_model_and_views_of_its_state(caplog):
    assert resumed(lambda: "Hopper-v5", caplog, wrappers=[Windy]) == EXACT


class Levelled(Walker):
    def __init__(self, shared, choices):
        self.shared, self.drawn = shared, random.choice(choices)
        self.private = np.full(random.randint(1, 9), random.random())

    def move(self, action):
        return action * self.shared["level"] + self.drawn[0] + self.private.sum()


@pytest.mark.parametrize("num_envs", [1, 2])
def test_a_dict_that_a_callback_shares_stays_shared(num_envs, caplog):
    made = []

    def make():
        shared, choices = {"level": 0}, [[number] for number in range(9)]
        made.append((shared, choices))
        return lambda: Levelled(shared, choices)

    class Curriculum(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            made[-1][0]["level"] += 1

    sizes = {"num_envs": num_envs, "rollout_steps": 32 // num_envs}
    assert resumed(make, caplog, lambda: [Curriculum()], **sizes) == EXACT
    assert made[-1] == ({"level": 4}, [[number] for number in range(9)])


def test_state_that_no_snapshot_can_reach_is_found_out(caplog):
    class Outside(Walker):
        def move(self, action):
            return action + next(ticks[0])

    def make():
        ticks[0] = itertools.count()
        return Outside

    ticks = [None]
    line, same = resumed(make, caplog)
    assert "not exactly: a restored copy of the simulators did not step" in line and not same


class Tabled(Walker):
    def __init__(self, table):
        self.table = table

    def move(self, action):
        return self.table[self.steps + action]


@pytest.mark.parametrize(
    ("convert", "backend"), [(np.array, "sync"), (np.array, "async"), (torch.tensor, "sync")]
)
def test_a_table_that_all_environments_have_is_stored_once(convert, backend, caplog):
    table = convert(np.random.default_rng(0).random(125_000))
    sizes = {"num_envs": 4, "rollout_steps": 8, "num_workers": 2, "backend": backend}
    assert resumed(lambda: Tabled, caplog, env_kwargs={"table": table}, **sizes) == EXACT
    assert Path("half.ckpt").stat().st_size < 1.5 * table.nbytes
