"""Reaching running environments, a factory's index, and a back end of the user's."""

import logging
import threading
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from batched_envs import LikeManiSkill
from curriculum import WeakerMotor
from helpers import SMALL, assert_same_run, cli, collect, fit, rows, small_data, small_ppo
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import LambdaCallback
from toy_envs import Counter

from ppo_lightning import ActorCritic, PeriodicEvaluation
from ppo_lightning.errors import SettingError, SimulatorError


class Numbered(Counter):
    def __init__(self, index=None):
        super().__init__(offset=index, blind=True)

    def shifted(self, by, times=1):
        return (self.offset + by) / times

    def lock_of(self):
        return threading.Lock()


@pytest.fixture
def started():
    running = []

    def start(data):
        agent = ActorCritic()
        agent.build(data.spaces, critic=False)
        running.append(data)
        return iter(data.start(agent, 0))

    yield start
    for data in running:
        data.stop()


def grouped(num_envs):
    wrapped = lambda index: gym.wrappers.ClipAction(Numbered(index))  # noqa: E731
    return gym.vector.SyncVectorEnv([partial(wrapped, index) for index in range(num_envs)])


@pytest.mark.parametrize("backend", ["sync", "async", "vector"])
def test_attributes_are_reached_through_wrappers_and_workers(backend, started):
    env, wrapper = (
        (grouped, "RecordEpisodeStatistics") if backend == "vector" else (Numbered, "ClipAction")
    )
    data = small_data(env, backend=backend, num_envs=3, num_workers=2, wrappers=[wrapper])
    batches = started(data)
    assert data.get_attr("offset") == (0, 1, 2)
    assert data.call("shifted", 3, times=2) == (1.5, 2, 2.5)
    data.set_attr("offset", [7, 8, 9])
    assert next(batches)["observation"][:, -1, 0].tolist() == [7, 8, 9]
    with pytest.raises(SettingError, match="attribute 'ofset'"):
        data.set_attr("ofset", 1)
    with pytest.raises(SettingError, match="each of 3 environments"):
        data.set_attr("offset", [1, 2])
    data.set_attr("offset", 4)
    assert data.get_attr("offset") == (4, 4, 4)


def test_workers_outlive_a_call_that_fails(started):
    data = small_data(Numbered, backend="async", num_workers=2)
    started(data)
    with pytest.raises(SimulatorError, match="environment 0 failed in shifted: ZeroDivision"):
        data.call("shifted", 1, times=0)
    with pytest.raises(SettingError, match="cannot pass between processes"):
        data.call("lock_of")
    assert data.get_attr("offset") == (0, 1)


def test_a_batched_simulators_tensor_takes_a_value_for_each_row(started):
    data = small_data(LikeManiSkill())
    batches = started(data)
    data.set_attr("pay", [2, 3])
    assert data.get_attr("pay") == (2, 3) and next(batches)["reward"][:, 0].tolist() == [2, 3]
    with pytest.raises(SettingError, match="share 'auto_reset'"):
        data.set_attr("auto_reset", [True, False])


def test_torchrl_environments_are_reached_and_envpool_says_that_it_cannot_be(started):
    data = small_data("torchrl.envs.PendulumEnv", backend="torchrl", drop=["params"])
    started(data)
    data.set_attr("DEFAULT_X", [1.0, 2.0])
    assert data.get_attr("DEFAULT_X") == (1, 2)
    data = small_data(backend="envpool")
    started(data)
    with pytest.raises(SettingError, match="EnvPool cannot reach"):
        data.set_attr("gravity", 1)


def test_a_value_that_is_set_before_the_start_waits_and_outlasts_a_snapshot():
    def run(offset, rollouts, path=None):
        model, seen = small_ppo(), []
        callback = LambdaCallback(
            on_train_start=lambda trainer, _: trainer.datamodule.set_attr("offset", offset),
            on_train_batch_start=lambda *given: seen.append(given[2]["observation"][0, :, 0]),
        )
        fit(model, small_data(Numbered, rollouts=rollouts), [callback], path)
        model.trainer.save_checkpoint("saved.ckpt")
        return seen[0]

    assert run(5, 1).unique().tolist() == [5]
    assert run(6, 2, "saved.ckpt")[-1] == 6
    with pytest.raises(SettingError, match="no environments are running"):
        small_data().get_attr("gravity")


class Indices(Callback):
    def on_train_epoch_end(self, trainer, pl_module):
        own = torch.tensor(trainer.datamodule.get_attr("offset"))
        assert pl_module.all_gather(own).tolist() == [[0, 1], [2, 3]]
        Path(f"checked {trainer.global_rank}").touch()


def test_an_index_is_unique_over_processes(tmp_path):
    fit(small_ppo(), small_data(Numbered), [Indices()], devices=2, strategy="ddp_fork")
    assert len(list(tmp_path.glob("checked *"))) == 2


def test_evaluation_gets_an_index_of_its_own_and_a_given_index_is_kept():
    made = []

    def make(index):
        made.append(index)
        return Numbered(index)

    fit(small_ppo(), small_data(make, rollouts=1), [PeriodicEvaluation(1, episodes=1)])
    assert made == [0, 0, 1, 2, 2]  # the first is asked for its spaces, and closed
    for data in (small_data(partial(make, index=7)), small_data(make, env_kwargs={"index": 7})):
        assert collect(data)["observation"].unique().tolist() == [7]


def test_the_curriculum_survives_a_resume():
    callback = f"--trainer.callbacks+={{class_path: {WeakerMotor.__module__}.WeakerMotor, "
    flags = ["fit", *SMALL, callback + "init_args: {good_return: 1}}"]
    assert cli(*flags, "--data.total_steps=192", "--run_dir=whole") == 0
    assert cli(*flags, "--data.total_steps=96", "--run_dir=parts") == 0
    assert cli("fit", "--resume=auto", "--run_dir=parts", "--data.total_steps=192") == 0
    assert_same_run("whole", "parts")
    assert float(rows("parts")[-1]["curriculum/force"]) < 9


@pytest.mark.parametrize(
    ("opening", "gravity", "how"),
    [(5.0, 7.0, "exactly."), (7.0, 7.0, "exactly."), (6.0, 6.0, "set_attr has changed gravity.")],
)
def test_a_resume_tells_a_scripts_opening_value_from_a_new_one(opening, gravity, how, caplog):
    def train(opening, rollouts, path=None):
        def after(trainer, _):
            seen.append(data.get_attr("gravity"))
            data.set_attr("gravity", 7.0)
            trainer.save_checkpoint("saved.ckpt")

        data = small_data(rollouts=rollouts)
        data.set_attr("gravity", opening)
        fit(small_ppo(update_epochs=1), data, [LambdaCallback(on_train_epoch_end=after)], path)

    seen = []
    train(5.0, 1)
    with caplog.at_level(logging.INFO):
        train(opening, 2, "saved.ckpt")
    assert seen == [(5.0, 5.0), (gravity, gravity)]
    (line,) = (line for line in caplog.messages if line.startswith("Resuming"))
    assert line.endswith(how)


def test_a_back_end_is_chosen_by_its_class_path():
    flags = ["--data.backend=custom_simulator.Points", "--data.total_steps=64", "--run_dir=run"]
    assert cli("fit", *SMALL, *flags) == cli("evaluate", "run") == 0
    assert rows("run")[-1]["episode/length"] == "20.0"
    for backend, message in (("vectr", "not one of"), ("toy_envs.Counter", "not a subclass")):
        with pytest.raises(SettingError, match=message):
            small_data(backend=backend)
