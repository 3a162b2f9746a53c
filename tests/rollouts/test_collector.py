import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from helpers import collect, fit, small_data, small_ppo
from torch.testing import assert_close
from torchrl.collectors import BaseCollector, Collector
from torchrl.envs import GymWrapper
from toy_envs import Counter, Masked

from ppo_lightning import GAE, ActorCritic
from ppo_lightning.errors import PPOWarning, SettingError, SimulatorError


class SameStart(gym.Wrapper):
    """The stock collector resets more often before it starts, so seeds alone would not line up."""

    def reset(self, *, seed=None, options=None):
        return self.env.reset(seed=3)


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_transitions_equal_the_stock_collectors(env):
    data = small_data(
        env,
        num_envs=1,
        rollout_steps=60,
        env_kwargs={"max_episode_steps": 20},
        wrappers=[SameStart],
    )
    agent = ActorCritic(rescale_actions=False)
    ours = collect(data, agent, rollouts=2)[0]
    assert isinstance(data.make_collector(agent), BaseCollector)

    simulator = GymWrapper(
        SameStart(gym.make(env, max_episode_steps=20)), categorical_action_encoding=True
    )
    actions = iter(ours["action"])
    stock = Collector(
        simulator,
        lambda step: step.set("action", next(actions)),
        frames_per_batch=120,
        trust_policy=True,
        use_buffers=False,
    )
    actions = iter(ours["action"])  # again: making the collector tried the policy once
    theirs = next(iter(stock))
    assert ours["done"].sum() >= 6
    assert_close(ours["observation"], theirs["observation"])
    assert_close(ours["next_observation"], theirs["next", "observation"])
    for key in ("reward", "done", "terminated"):
        assert_close(ours[key], theirs["next", key][:, 0])


@pytest.mark.parametrize("truncate", [False, True])
@pytest.mark.parametrize("backend", ["sync", "async", "torchrl"])
def test_every_back_end_gives_the_same_episodes_with_no_filler(backend, truncate):
    settings = (
        {"truncate": truncate, "lengths": [3]} if backend == "torchrl" else {"truncate": truncate}
    )
    data = small_data(
        "toy_envs:Counter-v0", num_envs=3, rollout_steps=2, backend=backend, env_kwargs=settings
    )
    batch = collect(data, rollouts=3)
    counts = [0, 1, 2, 0, 1, 2] if backend == "torchrl" else [0, 1, 0, 1, 2, 0]
    returns = [0, 0, 3, 0, 0, 3] if backend == "torchrl" else [0, 2, 0, 0, 3, 0]
    for row in batch:
        assert row["observation"][:, 0].tolist() == counts
        assert row["next_observation"][:, 0].tolist() == [count + 1 for count in counts]
        assert row["is_init"].tolist() == [count == 0 for count in counts]
        assert row["episode_return"].tolist() == row["episode_length"].tolist() == returns
        assert row["done"].tolist() == [value > 0 for value in returns]
        assert row["terminated"].tolist() == [value > 0 and not truncate for value in returns]


def test_only_the_truncated_environment_bootstraps_from_its_final_observation():
    lengths = iter([9, 1, 9])  # the first environment made is only asked for its spaces
    data = small_data(lambda: Counter([next(lengths)], truncate=True), rollout_steps=2)
    agent = ActorCritic(hidden_sizes=[], normalize_observations=False, value_head=None)
    rollout = collect(data, agent)
    agent.critic_output.load_state_dict(
        {"weight": torch.tensor([[8.0]]), "bias": torch.tensor([2.0])}
    )
    batch = GAE(0.9, 1)(agent.annotate(rollout))
    assert_close(batch["value_target"], torch.tensor([[10, 10], [1 + 0.9 * 17.2, 17.2]]))
    assert batch["reward"].unique().tolist() == [1]


def test_an_episode_over_three_rollouts_counts_once():
    history = fit(
        small_ppo(), small_data(Counter, rollouts=4, num_envs=1, env_kwargs={"lengths": [48, 2]})
    )
    assert [row.get("episode/return") for row in history] == [None, None, 48, 25]


def test_a_transform_that_writes_into_done_starts_no_episode():
    data, agent = small_data("Pendulum-v1", rollout_steps=2), ActorCritic()
    agent.build(data.spaces, critic=False)
    batches = iter(data.start(agent.eval(), 0))
    next(batches)["done"][:, -1] = True
    assert not next(batches)["is_init"].any()
    data.stop()


def test_one_number_is_not_spread_over_an_info_entry_that_had_two():
    class Shrinking(gym.Wrapper):
        reports = iter([[1.0, 2.0], 5.0])

        def step(self, action):
            return *self.env.step(action)[:4], {"place": next(self.reports)}

    data = small_data(num_envs=1, rollout_steps=2, wrappers=[Shrinking], info_keys=["place"])
    with pytest.raises(SimulatorError, match="must be numbers of one shape"):
        collect(data)


def test_info_entries_ride_along_and_scalars_are_logged():
    data = small_data(Counter, rollouts=1, rollout_steps=10, info_keys=["success", "pair"])
    assert collect(data)["info", "pair"][0, 0].tolist() == [1, 2]
    assert fit(small_ppo(), data)[0]["info/success"] == 0.5


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", "worker 0 .*environment 0 .*ZeroDivisionError"),
        ("exit", "worker 0 .*code 7"),
        ("hang", "worker 0 .*no answer in 1 s"),
    ],
)
def test_a_failing_worker_is_named_and_no_child_is_left(fault, message, monkeypatch):
    monkeypatch.setattr("ppo_lightning.rollouts.backends.workers.CLOSING_SECONDS", 0.1)
    data = small_data(
        Counter, backend="async", num_workers=2, worker_timeout=1, env_kwargs={"fault": fault}
    )
    with pytest.raises(SimulatorError, match=message):
        fit(small_ppo(), data)
    assert not multiprocessing.active_children()


def test_an_observation_of_the_wrong_size_is_refused():
    class Wrong(Counter):
        observation_space = gym.spaces.Box(0, 1, (3,))

    with pytest.raises(SimulatorError, match=r"shape \[1\] does not fit"):
        collect(small_data(Wrong))


def test_workers_know_environments_that_this_process_registered():
    gym.register("RegisteredHere-v0", entry_point=Counter)
    assert collect(small_data("RegisteredHere-v0", backend="async"))["reward"].sum() == 32


def test_workers_give_the_same_rollout_as_one_process():
    batches = []
    for backend in ("sync", "async"):
        torch.manual_seed(0)
        batches.append(
            collect(small_data(Masked, num_envs=5, backend=backend, num_workers=2)).to_dict()
        )
    assert_close(*batches, rtol=0, atol=0)


def test_envpool_transitions_follow_gymnasiums_physics_with_no_filler():
    data = small_data(backend="envpool", rollout_steps=60, env_kwargs={"max_episode_steps": 15})
    batch, oracle = collect(data), gym.make("CartPole-v1").unwrapped
    assert batch["terminated"].any() and (batch["done"] & ~batch["terminated"]).any()
    assert batch["observation"][batch["is_init"]].abs().max() <= 0.05
    assert batch["reward"].unique().tolist() == [1]
    for step in batch.reshape(-1):
        oracle.reset()
        oracle.state = step["observation"].numpy()
        assert_close(
            step["next_observation"].numpy(), oracle.step(int(step["action"]))[0], atol=1e-5, rtol=0
        )


def test_a_batched_torchrl_environment_trains():
    from torchrl.envs import PendulumEnv, SerialEnv, StepCounter

    def make():
        return SerialEnv(2, PendulumEnv).append_transform(StepCounter(5))

    model = small_ppo(agent=ActorCritic(memory="gru"))
    data = small_data(make, backend="torchrl", drop=["params", "step_count"])
    last = fit(model, data)[-1]
    assert last["episode/length"] == 5 and last["policy/first_ratio_error"] < 1e-4
    assert len(data.evaluate(model.agent, episodes=3, seed=0)) == 3
    with pytest.raises(SettingError, match="batch of 2"):
        fit(small_ppo(), small_data(make, backend="torchrl", num_envs=3))


def test_a_rollout_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(SettingError, match=r"needs about [\d,.]+ GB"):
        small_data(num_envs=10**6, rollout_steps=10**6).read_spaces()


@pytest.mark.parametrize(
    ("own", "limits"),
    [
        ("0::/", {"memory.max": "200000000"}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": "200000000"}),
        ("4:cpu,memory:/docker/a\n0::/", {"memory/memory.limit_in_bytes": "200000000"}),
    ],
)
def test_a_rollout_must_fit_in_its_container(own, limits, monkeypatch):
    monkeypatch.setattr("ppo_lightning.runtime.capacity.OWN_GROUPS", Path("own"))
    monkeypatch.setattr("ppo_lightning.runtime.capacity.GROUPS", Path("groups"))
    for path, text in {"own": own, **{f"groups/{k}": v for k, v in limits.items()}}.items():
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(f"{text}\n")
    small_data(num_envs=10, rollout_steps=10**5).read_spaces()
    with pytest.raises(SettingError, match=r"limited to 0\.2 GB; lower either"):
        small_data(num_envs=100, rollout_steps=10**5).read_spaces()


def test_an_evaluation_episode_that_is_cut_short_is_reported(monkeypatch):
    monkeypatch.setattr("ppo_lightning.rollouts.evaluation.LONGEST_EVALUATION_EPISODE", 50)
    data, agent = small_data(Counter, env_kwargs={"lengths": [99]}), ActorCritic()
    agent.build(data.spaces, critic=False)
    with pytest.warns(PPOWarning, match="ended after 50 steps"):
        assert data.evaluate(agent, 1, seed=0) == [50]


def test_a_script_that_never_stops_its_workers_still_exits():
    script = """
import gc
import multiprocessing
gc.disable()  # it would walk the imports again and again
from ppo_lightning import ActorCritic, GymRollouts
gc.freeze()
gc.enable()
data, agent = GymRollouts(backend="async", num_workers=2), ActorCritic()
agent.build(data.spaces, critic=False)
data.start(agent, seed=0)
print(len(multiprocessing.active_children()))
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=120)
    assert (done.returncode, done.stdout.strip()) == (0, b"2")


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the process's cores")
def test_by_default_there_is_a_worker_for_each_core_that_the_job_may_use():
    cores, data, agent = os.sched_getaffinity(0), small_data(backend="async"), ActorCritic()
    agent.build(data.spaces, critic=True)
    os.sched_setaffinity(0, [min(cores)])
    try:
        assert len(data.start(agent, 0).envs.workers) == 1
    finally:
        os.sched_setaffinity(0, cores)
        data.stop()


def test_mujoco_prints_nothing_and_leaves_no_log(capfd):
    collect(small_data("HalfCheetah-v5"))
    assert capfd.readouterr() == ("", "") and not list(Path().iterdir())
