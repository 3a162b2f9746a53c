"""Simulators that allow one copy, or that start processes."""

import multiprocessing
import os
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch
from helpers import collect, fit, small_data, small_ppo
from lightning.pytorch import Trainer
from toy_envs import Counter

from ppo_lightning import GymRollouts, run_folder
from ppo_lightning.callbacks import PeriodicEvaluation
from ppo_lightning.errors import SettingError


def once_only():
    made = []

    def make():
        assert not made, "the licence is spent"
        made.append(Counter())
        return made[0]

    return make


def test_one_object_cannot_be_two_environments():
    env = Counter()
    with pytest.raises(SettingError, match="the same environment twice"):
        collect(small_data(lambda: env))
    with pytest.raises(SettingError, match="the training environment again"):
        fit(small_ppo(), small_data(lambda: env, num_envs=1), [PeriodicEvaluation(16)])


def test_a_simulator_that_opens_once_trains_and_says_at_once_that_it_cannot_evaluate():
    assert len(fit(small_ppo(), small_data(once_only(), num_envs=1))) == 2
    model = small_ppo()
    with pytest.raises(SettingError, match=r"leave out eval_every.*licence"):
        fit(model, small_data(once_only(), num_envs=1), [PeriodicEvaluation(1000)])
    assert model.env_steps == 0


def test_a_setting_changed_after_the_spaces_were_read_reaches_the_environment():
    data = small_data(Counter, num_envs=1)
    assert data.spaces
    data.env_kwargs["offset"] = 7
    assert collect(data)["observation"][0, 0] == 7


def test_a_setting_changed_after_construction_is_the_one_that_is_saved():
    model, data = small_ppo(), small_data(Counter, rollouts=1)
    data.env_kwargs["offset"] = 7
    data.wrappers.append("ClipAction")
    fit(model, data)
    model.trainer.save_checkpoint("saved.ckpt")
    loaded = GymRollouts.load_from_checkpoint("saved.ckpt")
    assert (loaded.env_kwargs, loaded.wrappers) == ({"offset": 7}, ["ClipAction"])


class Parent(Counter):
    def __init__(self, tidy):
        super().__init__()
        self.tidy, self.children = tidy, []

    def reset(self, **kwargs):
        if not self.children:
            forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(300,))
            forked.start()
            self.children = [forked, subprocess.Popen(["sleep", "300"])]
            for child in self.children:
                Path(f"{child.pid}.pid").touch()
        return super().reset(**kwargs)

    def close(self):
        if self.tidy and self.children:
            for child in self.children:
                child.terminate()
            self.children[0].join(3)
            self.children[1].wait(3)
            Path(f"{os.getpid()}.closed").write_text(str(self.children[0].exitcode))


@pytest.mark.parametrize(("backend", "tidy"), [("async", True), ("async", False), ("sync", True)])
def test_no_child_of_a_simulator_outlives_the_run(backend, tidy, monkeypatch):
    monkeypatch.setattr("ppo_lightning.rollouts.backends.workers.CLOSING_SECONDS", 4 if tidy else 0)
    data = small_data(lambda: Parent(tidy), backend=backend, num_workers=1, num_envs=1)
    Trainer(**run_folder("run", report=False)).fit(small_ppo(), data)
    pids = [int(path.stem) for path in Path().glob("*.pid")]
    assert len(pids) == 2
    children = [psutil.Process(pid) for pid in pids if psutil.pid_exists(pid)]
    left = psutil.wait_procs(children, timeout=0.5)[1]
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in left)
    assert [path.read_text() for path in Path().glob("*.closed")] == (["-15"] if tidy else [])


def test_closing_torchrls_environments_leaves_the_number_of_threads(monkeypatch):
    monkeypatch.setattr("torchrl._THREAD_POOL_INIT", 2)
    collect(small_data(backend="torchrl", rollout_steps=1))
    assert torch.get_num_threads() == 1
