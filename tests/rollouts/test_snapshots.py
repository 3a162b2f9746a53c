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
from helpers import fit, small_data, small_ppo
from lightning.pytorch import Callback
from snapshotting import Walker, collecting, continued, following, saved

from ppo_lightning.rollouts.environments import CannotSnapshot, PartlyRestored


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


EPISODES, NOISE, steps = {"played": 0}, random.Random(), 0


class Tiring(Walker):
    def start(self):
        EPISODES["played"] += 1

    def move(self, action):
        return action + (EPISODES["played"] > 1000)  # which a short trial never sees


def test_a_global_that_changed_is_named_though_it_has_had_no_effect_yet():
    state, _ = saved(Tiring)
    EPISODES["played"] = 0
    with pytest.raises(PartlyRestored, match=r"test_snapshots\.EPISODES, which changed"):
        continued(state, Tiring)


class Noisy(Walker):
    def move(self, action):
        return self.steps + NOISE.random()


def test_a_modules_generator_is_saved_and_a_global_named_like_an_attribute_is_ignored(monkeypatch):
    with collecting(Noisy) as collector:
        monkeypatch.setitem(globals(), "steps", 1)
        state, expected = collector.state_dict(), following(collector)
    monkeypatch.setitem(globals(), "steps", 2)
    assert torch.equal(continued(state, Noisy), expected)


class Sloped(Walker):
    def __init__(self, slope, offset=None):
        self.slope, self.offset = slope, offset or random.SystemRandom().random()

    def move(self, action):
        return self.slope * self.steps + self.offset


def test_a_snapshot_does_not_undo_a_factorys_new_argument():
    state, expected = saved(lambda: Sloped(1), num_envs=1)
    assert torch.equal(continued(state, lambda: Sloped(1), num_envs=1), expected)
    with pytest.raises(CannotSnapshot, match=r"Sloped\.slope was 1 and is now 2"):
        continued(state, lambda: Sloped(2), num_envs=1)


def test_atari_goes_on_repeating_the_action_that_it_held():
    game = {"obs_type": "ram", "repeat_action_probability": 0.8}
    settings = {"env_kwargs": game, "num_envs": 1, "rollout_steps": 20}
    state, expected = saved("ALE/Pong-v5", **settings)
    assert torch.equal(continued(state, "ALE/Pong-v5", **settings), expected)
    with collecting("ALE/Pong-v5", **settings) as never_saved:
        assert torch.equal([following(never_saved) for _ in range(3)][-1], expected)


class Counting(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1)
        self.calls = 0

    def forward(self, inputs):
        self.calls += 1
        return super().forward(inputs) * self.calls


class Learning(Walker):
    def __init__(self):
        self.network = Counting()
        self.optimizer = torch.optim.Adam(self.network.parameters(), 0.1)

    @torch.enable_grad()
    def move(self, action):
        self.optimizer.zero_grad()
        loss = self.network(torch.ones(1)).square()
        loss.backward()
        self.optimizer.step()
        return loss.item()


def test_an_environments_own_network_and_optimiser_go_on():
    state, expected = saved(Learning)
    assert torch.equal(continued(state, Learning), expected)
