"""Vector environments, TorchRL's and VMAS go on exactly, or say that they cannot."""

import itertools
import logging
import pickle
import sys
import threading
import zlib
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from batched_envs import InTensors, LikeIsaacLab, LikeManiSkill, LikeMjlab
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from helpers import SMALL, assert_same_run, cli
from snapshotting import Walker, checkpointed, collecting, continued, following, readable, saved
from torch.testing import assert_close
from torchrl.envs import (
    CatFrames,
    Compose,
    GymEnv,
    GymWrapper,
    ParallelEnv,
    PendulumEnv,
    SerialEnv,
    StepCounter,
    TransformedEnv,
)
from toy_envs import Counter, GlobalDice, Masked
from toy_games import Choir

from ppo_lightning import PettingZooRollouts
from ppo_lightning.batch import valid_steps
from ppo_lightning.games.vmas import make_vmas
from ppo_lightning.rollouts.environments import CannotSnapshot, PartlyRestored
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.snapshots.in_place import InPlace

MODES = list(AutoresetMode)
VECTOR = {"backend": "vector"}


def group(make, in_processes=True, **settings):
    """The settings of a group of what ``make`` makes, given by an id."""
    name = f"Group{len(gym.registry)}-v0"
    gym.register(name, make, order_enforce=False, disable_env_checker=True)
    mode, more = ("async", {"context": "fork"}) if in_processes else ("sync", {})
    made = {"vectorization_mode": mode, "vector_kwargs": more | settings}
    return {"env": name, "env_kwargs": made, **VECTOR}


def assert_goes_on(env, **settings):
    """Another collector gives the same two rollouts from the checkpoint. Returns the first."""
    with collecting(env, **settings) as collector:
        batches = iter(collector)
        next(batches), next(batches)
        state, expected = checkpointed(collector), [next(batches), next(batches)]
    with collecting(env, **settings) as collector:
        collector.load_state_dict(state)
        for wanted, batch in zip(expected, collector, strict=False):
            assert_close(batch.to_dict(), wanted.to_dict(), rtol=0, atol=0, equal_nan=True)
    assert "trial" in state
    return expected[0]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        (["--data.backend=vector", "--data.wrappers=[NormalizeReward]"], 32),
        (
            [
                *("--data=PettingZooRollouts", "--data.env_id=vmas:navigation"),
                "--data.env_kwargs={n_agents: 2, max_steps: 11}",
            ],
            64,
        ),
    ],
    ids=["vector", "vmas"],
)
def test_a_resumed_run_equals_an_unbroken_one(flags, steps, caplog):
    command = ["fit", *flags, *SMALL, f"--data.total_steps={3 * steps}"]
    assert cli(*command, "--run_dir=whole") == 0
    assert cli(*command, "--run_dir=broken", "--trainer.max_epochs=2") == 0
    with caplog.at_level(logging.INFO):
        assert cli("fit", "--run_dir=broken", "--resume=auto", "--trainer.max_epochs=-1") == 0
    (line,) = (line for line in caplog.messages if line.startswith("Resuming"))
    assert line.endswith("steps, exactly.")
    assert_same_run("whole", "broken")


class Tolled(Masked):
    """Episodes of a fixed length, with a mask and with numbers in ``info``."""

    def __init__(self, length):
        super().__init__()
        self.length = length

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        info |= {"toll": self.np_random.random(), "count": float(self.count)}
        return observation, reward, False, self.count == self.length, info


@pytest.mark.parametrize("mode", MODES)
def test_a_group_goes_on_in_each_mode(mode):
    """With next-step resets, a reset is due after the trial, at the checkpoint, both, or never."""

    def make():
        copies = [partial(Tolled, length) for length in (5, 10, 4, 7)]
        return SyncVectorEnv(copies, autoreset_mode=mode)

    settings = {"num_envs": 4, "signals": ["toll"], "info_keys": ["count"]}
    batch = assert_goes_on(make, **VECTOR, **settings)
    if mode is AutoresetMode.NEXT_STEP:
        assert batch["valid"][:, 0].tolist() == [True, False, True, True]


@pytest.mark.parametrize(
    ("mode", "length", "counts"),
    [
        *[(mode, 10, mode is not AutoresetMode.NEXT_STEP) for mode in MODES],
        (AutoresetMode.NEXT_STEP, 5, True),  # the trial leaves a reset due, and the checkpoint not
    ],
)
def test_so_does_one_in_other_processes(mode, length, counts):
    settings = group(partial(Tolled, length), autoreset_mode=mode)
    batch = assert_goes_on(**settings, signals=["toll"], info_keys=["count"])
    assert valid_steps(batch)[:, 0].tolist() == [counts] * 2


class Undeclared(VectorWrapper):
    """It does not say when it resets."""

    def __init__(self, mode):
        super().__init__(SyncVectorEnv([partial(Counter, [7])] * 2, autoreset_mode=mode))
        self.env.autoreset_mode, self.mode = None, mode
        self.metadata = {}

    def step(self, actions):
        self.env.autoreset_mode = self.mode
        return self.env.step(actions)


class Fading(VectorWrapper):
    scale = 1.0

    def step(self, actions):
        observation, reward, *rest = self.env.step(actions)
        self.scale *= 0.9
        return observation, reward * self.scale, *rest


SHORT = {"max_episode_steps": 7}
CASES = {
    "native": ("CartPole-v1", {"env_kwargs": SHORT}),
    "an id in this process": ("Pendulum-v1", {"env_kwargs": SHORT}),
    "an id in others": (
        "Pendulum-v1",
        {
            "env_kwargs": SHORT
            | {"vectorization_mode": "async", "vector_kwargs": {"context": "fork"}}
        },
    ),
    "wrappers": ("CartPole-v1", {"wrappers": ["RecordEpisodeStatistics", Fading, InTensors]}),
    "mujoco": ("Hopper-v5", {}),
    "global generators": ((DICE := group(GlobalDice))["env"], {"env_kwargs": DICE["env_kwargs"]}),
    "guessed next-step": (partial(Undeclared, AutoresetMode.NEXT_STEP), {}),
    "guessed same-step": (partial(Undeclared, AutoresetMode.SAME_STEP), {}),
    "tensors": (LikeManiSkill, {"info_keys": ["success"]}),
}


@pytest.mark.parametrize("case", CASES)
def test_a_vector_environment_goes_on(case):
    env, settings = CASES[case]
    assert_goes_on(env, **VECTOR, **settings)


def test_the_users_own_object_goes_on_and_an_earlier_one_is_left_alone(monkeypatch):
    first, second = (Fading(SyncVectorEnv([Walker] * 2)) for _ in range(2))
    monkeypatch.setattr(sys.modules["__main__"], "first", first, raising=False)
    walkers, makers = list(second.env.envs), second.env.env_fns
    state, expected = saved(first)
    first.scale = 7
    assert torch.equal(continued(state, second), expected)
    assert (first.scale, second.scale) == (7, pytest.approx(0.9**15))
    assert second.env.envs == walkers and second.env.env_fns is makers


class Sloped(Walker):
    def __init__(self, slope):
        self.slope, self.api_key = slope, "sk-0123456789abcdef"

    def move(self, action):
        return self.slope * self.steps


@pytest.mark.parametrize("in_processes", [False, True])
def test_copies_keep_their_secrets_their_new_arguments_and_their_distrust(in_processes):
    def sloped(slope):
        return group(partial(Sloped, slope), in_processes)

    state, _ = saved(**sloped(1))
    assert b"Sloped" in readable(state) and b"0123456789abcdef" not in readable(state)
    with pytest.raises(CannotSnapshot, match=r"Sloped\.slope was 1 and is now 2"):
        continued(state, **sloped(2))

    class Planted:
        def __reduce__(self):
            return Path.touch, (Path("mark"),)

    stream = zlib.compress(pickle.dumps(Planted()))
    state["simulators"][-1]["stream"] = torch.tensor(list(stream), dtype=torch.uint8)
    with collecting(**sloped(1)) as untouched:
        expected = following(untouched)
    with collecting(**sloped(1)) as collector:
        with pytest.raises(CannotSnapshot, match="--trust"):
            collector.load_state_dict(state)
        assert torch.equal(following(collector), expected) and not Path("mark").exists()


def test_a_function_that_gives_one_object_does_not_see_it_closed_by_a_new_argument():
    first, second = (SyncVectorEnv([partial(Sloped, slope)] * 2) for slope in (1, 2))
    state, _ = saved(lambda: first, **VECTOR)
    with collecting(lambda: second, **VECTOR) as collector:
        with pytest.raises(CannotSnapshot, match="was 1 and is now 2"):
            collector.load_state_dict(state)
        assert not second.closed


def test_state_that_no_snapshot_can_reach_is_found_out():
    ticks = itertools.count()

    class Outside(Walker):
        def move(self, action):
            return next(ticks)

    state, _ = saved(lambda: SyncVectorEnv([Outside] * 2), **VECTOR)
    with pytest.raises(PartlyRestored, match="did not step as the original had"):
        continued(state, lambda: SyncVectorEnv([Outside] * 2), **VECTOR)


class Locked(Walker):
    def __init__(self):
        self.lock = threading.Lock()


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        (LikeIsaacLab, "Isaac Lab"),
        (LikeMjlab, "mjlab"),
        (type("Task", (LikeManiSkill,), {"__module__": "mani_skill.envs"}), "ManiSkill"),
        (type("Slotted", (LikeManiSkill,), {"__slots__": ["held"]}), "loads as a copy"),
        (lambda: SyncVectorEnv([Locked] * 2), "cannot pickle '_thread.lock'"),
        (lambda: AsyncVectorEnv([Walker] * 2, context="fork"), "give its id"),
    ],
)
def test_one_that_cannot_be_saved_stores_only_the_reason(env, reason):
    state, _ = saved(env, **VECTOR)
    assert not state.keys() & {"simulators", "trial"}
    with pytest.raises(CannotSnapshot, match=reason):
        continued(state, env, **VECTOR)


def test_simulators_out_of_reach_are_named():
    import ale_py

    for env, reason in (
        (ale_py.vector_env.AtariVectorEnv("pong", num_envs=1), "ALE's vector environment"),
        (ParallelEnv(1, PendulumEnv), "a SerialEnv can be saved"),
    ):
        with pytest.raises(CannotSnapshot, match=reason):
            InPlace(env).snapshot(None)


def stacked_pendulum():
    frames = CatFrames(3, dim=-1, in_keys=["observation"])
    return TransformedEnv(GymEnv("Pendulum-v1"), Compose(StepCounter(7), frames))


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"env_kwargs": SHORT, "wrappers": ["NormalizeReward"]}),
        (stacked_pendulum, {"drop": ["step_count"]}),
        (lambda: SerialEnv(2, stacked_pendulum), {"drop": ["step_count"]}),
    ],
    ids=["an id", "transforms", "a batch"],
)
def test_a_torchrl_environment_goes_on(env, settings):
    assert_goes_on(env, backend="torchrl", **settings)


def test_a_torchrl_copys_new_argument_takes_effect():
    def sloped(slope):
        return lambda: GymWrapper(Sloped(slope), categorical_action_encoding=True)

    state, _ = saved(sloped(1), backend="torchrl")
    with pytest.raises(CannotSnapshot, match=r"Sloped\.slope was 1 and is now 2"):
        continued(state, sloped(2), backend="torchrl")


def test_vmas_builds_its_world_from_the_runs_generators():
    """So an evaluation after a resume gets the same one. The eighth agent's colour is drawn."""
    colours, make = [], EnvMaker("vmas:navigation", {"n_agents": 8})
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        colours.append(make_vmas(make, 1, "cpu").world.agents[-1].color.tolist())
    assert colours[0] == colours[1] != colours[2]


@pytest.mark.parametrize(
    ("game", "arguments"),
    [("vmas:balance", {"max_steps": 6}), ("vmas:simple_tag", {"max_steps": 6}), (Choir, {})],
)
def test_a_batched_game_goes_on_into_new_episodes(game, arguments):
    teams = {"red": "adversary*", "green": "agent*"} if game == "vmas:simple_tag" else None
    batch = assert_goes_on(game, module=PettingZooRollouts, env_kwargs=arguments, teams=teams)
    assert batch["done"].any()
