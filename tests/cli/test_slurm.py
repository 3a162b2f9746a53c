"""Under SLURM's variables, with a stand-in for scontrol."""

import os
import signal
from pathlib import Path

import forked
import pytest
from helpers import SMALL, checkpoint, cli, rows, small_data, small_ppo
from lightning.pytorch import Trainer
from lightning.pytorch.utilities import rank_zero_only
from user_parts import EndOfTime

from ppo_lightning import run_folder
from ppo_lightning.cli.assembly import FitCLI
from ppo_lightning.cli.run_plan import plan_run
from ppo_lightning.errors import SettingError
from ppo_lightning.studies.launcher import Launcher

JOB = {"SLURM_JOB_ID": "42", "SLURM_JOB_NAME": "job"}
TASK = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0"}
TWO = ["--trainer.devices=2", "--trainer.accelerator=cpu", "--trainer.strategy=ddp"]


@pytest.fixture(autouse=True)
def _job(_isolated, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" > requeued\n')
    Path("scontrol").chmod(0o755)
    os.environ.update(JOB, PATH=f"{Path.cwd()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(rank_zero_only, "rank", 0)


@pytest.mark.parametrize("more", [{}, TASK], ids=["a batch script", "srun"])
def test_the_warning_signal_saves_and_requeues(more):
    os.environ.update(more)
    command = ["fit", *SMALL, "--run_dir=run", "--trainer.callbacks=user_parts.EndOfTime"]
    assert cli(*command) == 128 + signal.SIGUSR1
    assert Path("requeued").read_text() == "requeue 42\n"
    assert checkpoint("run")["ppo_lightning"]["env_steps"] == int(rows("run")[-1]["env_steps"])
    assert not list(Path().rglob("hpc_ckpt*"))


def test_a_script_saves_and_requeues_too():
    trainer = Trainer(**run_folder("run", callbacks=[EndOfTime()], logger=False, report=False))
    with pytest.raises(SystemExit):
        trainer.fit(small_ppo(), small_data(rollouts=9))
    assert Path("requeued").exists() and len(rows("run")) == 2


def test_a_study_in_a_job_of_four_tasks_runs_and_requeues(monkeypatch):
    monkeypatch.setattr("subprocess.Popen", forked.Popen)
    os.environ.update(TASK, SLURM_NTASKS="4")
    start, threads = Launcher.start, []

    def start_and_signal(launcher, *job):
        threads.append(launcher.variables["OMP_NUM_THREADS"])
        start(launcher, *job)
        signal.raise_signal(signal.SIGUSR1)

    del os.environ["OMP_NUM_THREADS"]
    monkeypatch.setattr(Launcher, "start", start_and_signal)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(6))
    Path("study.yaml").write_text("variants: {a: {}, b: {}}")
    assert cli("study", "study.yaml", "--jobs=2") == 128 + signal.SIGUSR1
    assert threads == ["3"] and Path("requeued").exists()


def test_two_devices_in_a_job_of_one_task_are_two_processes():
    os.environ.update(TASK)
    assert FitCLI(plan_run(TWO)).trainer.world_size == 2
    with pytest.raises(SettingError, match="2 processes, and the SLURM job has 1"):
        Trainer(devices=2, accelerator="cpu", logger=False).fit(small_ppo(), small_data())


def test_two_devices_in_a_job_of_four_tasks_are_refused(capsys):
    os.environ.update(TASK, SLURM_NTASKS="4")
    assert cli("fit", *TWO) == 2
    assert "ntasks" in capsys.readouterr().err


def test_a_lone_run_as_the_second_task_logs():
    os.environ.update(TASK, SLURM_NTASKS="4", SLURM_PROCID="1", SLURM_LOCALID="1")
    rank_zero_only.rank = 1  # as Lightning sets it on import
    logger = "--trainer.logger={class_path: CSVLogger, init_args: {save_dir: mine}}"
    assert cli("fit", *SMALL, "--data.total_steps=32", logger) == 0
    assert len(rows("mine/lightning_logs/version_0")) == 1
