import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from helpers import ROOT, assert_same_run, cli, finish, rows, start, wait_for_rows
from study_files import folders, results, write_study
from wandb_files import logged_records

from ppo_lightning.studies import launcher

LOSS = """
from pathlib import Path
from ppo_lightning import Objective

class Loss(Objective):
    def forward(self, batch):
        print("about to look")
        assert not Path("broken").exists(), "the disk fell off"
        return {"loss": -batch["log_ratio"].exp() * batch["advantage"] * 2}
"""
GATE = """
import gymnasium
from gymnasium.envs.classic_control import CartPoleEnv

class Gate(CartPoleEnv):
    def __init__(self, api_key, password):
        super().__init__()
        print("logging in with", api_key)
        assert api_key in ("hunter2-one", "hunter2-two") and password == "hunter2-flag"

gymnasium.register("Gate-v0", Gate, max_episode_steps=9)
"""
TABLES = """
import lightning, wandb

class Table(lightning.Callback):
    def on_train_start(self, trainer, pl_module):
        trainer.logger.experiment.log({"table": wandb.Table(["a"], [[1]])})
"""
#: Stands in for a run, since a real one takes ten seconds of imports. It presses Ctrl-C itself.
CTRL_C = """
import os, pathlib, signal, sys, time
from ppo_lightning.runtime import lifeline

def save(*_):
    pathlib.Path("saved").touch()
    sys.exit(3)  # what SIGTERM gives on Windows, and also the code for a diverged run

input()
signal.signal(signal.SIGTERM, save)
lifeline.watch()
os.kill(os.getppid(), signal.SIGINT)
while True:
    time.sleep(0.01)
"""


def test_failures_are_shown_and_retried_and_changes_are_noticed(capsys, monkeypatch):
    Path("own_loss.py").write_text(LOSS)
    Path("broken").touch()
    command = write_study(
        "variants:\n"
        "  '=1+1': {}\n"
        "  own: {model: {policy_loss: own_loss.Loss}}\n"
        "  wild: {model: {learning_rate: 1e30, max_grad_norm: null, agent: {value_head: null}}}\n"
    )
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert cli(*command) == 1
    assert [(row["variant"], row["status"]) for row in results()] == [
        ("'=1+1", "finished"),
        ("own", "failed"),
        ("wild", "diverged"),
    ]
    assert "the disk fell off" in Path("out/report.html").read_text()
    plain, _, _ = folders()
    assert results()[0]["final_return"] == rows(plain)[-1]["episode/return"]
    run = next(record.run for record in logged_records(plain) if record.HasField("run"))
    assert run.run_group == "out"
    assert {item.key: item.value_json for item in run.config.update}["variant"] == '"=1+1"'

    Path("broken").unlink()
    capsys.readouterr()
    assert cli(*command) == 0
    assert "2 done already, 1 to go" in capsys.readouterr().out

    # The last of many shards has no run to do, but the table is written anew.
    look = [*command, "--shard=9/10"]
    Path("own_loss.py").write_text(f"# a remark\n{LOSS}")
    assert cli(*look) == 0 and results()[1]["status"] == "finished"
    Path("own_loss.py").write_text(LOSS.replace("* 2", "* 3"))
    assert cli(*look) == 0
    assert [row["status"] for row in results()] == ["finished", "outdated", "diverged"]
    assert cli(*command, "--variants==1+1", "--model.estimator.gamma=0.5") == 0
    assert "gamma has changed" in capsys.readouterr().out
    assert len(list(Path("out/outdated").rglob("last.ckpt"))) == 1


def test_secrets_reach_each_run_and_no_file(capsys):
    Path("gate.py").write_text(GATE)
    command = write_study(
        "envs: [gate:Gate-v0]\ngrid: {data.env_kwargs.api_key: [hunter2-one, hunter2-two]}"
    )
    assert cli(*command, "--jobs=1", "--data.env_kwargs.password", "hunter2-flag") == 0
    assert [row["variant"] for row in results()] == ["api_key=#1", "api_key=#2"]
    assert "logging in with <secret>" in (folders()[1] / "log.txt").read_text()
    for path in Path("out").rglob("*"):
        assert b"hunter2" not in (path.read_bytes() if path.is_file() else b"") + bytes(path), path
    assert cli(*command, "--data.env_kwargs.password=hunter2-flag") == 0
    assert "2 done already" in capsys.readouterr().out


def test_each_run_of_a_launcher_can_give_wandb_a_table(monkeypatch):
    Path("own_table.py").write_text(TABLES)
    command = write_study("seeds: [0, 1]\nvariants: {a: {trainer: {callbacks: [own_table.Table]}}}")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert cli(*command, "--jobs=1") == 0
    assert [any(run.rglob("*.table.json")) for run in folders()] == [True, True]


def test_a_killed_study_leaves_no_orphan_and_resumes_and_shards_share_the_runs():
    command = write_study(
        "seeds: [5]\nvariants:\n"
        "  first: &slow {data: {total_steps: 1280}, trainer: {callbacks: [user_parts.Slow]}}\n"
        "  twin: *slow\n"
    )
    process = start(*command, "--shard=0/2", fresh_children=True)
    while not Path("out/study.json").exists() and process.poll() is None:
        time.sleep(0.1)
    wait_for_rows(process, folders()[0], 2)
    started = psutil.Process(process.pid).children(recursive=True)
    assert started
    process.kill()
    finish(process, -9)
    while any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in started):
        time.sleep(0.05)
    assert "Stopped at" in (folders()[0] / "log.txt").read_text()
    for shard in [start(*command, f"--shard={at}/2", NO_SIGNAL_COMES="1") for at in (1, 2)]:
        assert "1 runs: 0 done already" in finish(shard)
    assert [row["status"] for row in results()] == ["finished", "finished"]
    assert "exactly" in (folders()[0] / "log.txt").read_text()
    assert_same_run(*folders())


def test_commands_that_overlap_in_time_keep_each_others_runs(in_this_process, monkeypatch):
    command = write_study("seeds: [0, 1]\nvariants: {first: {}, second: {}}\n")
    alone = launcher.Launcher.start

    def start_after_another_command(*arguments):
        monkeypatch.setattr(launcher.Launcher, "start", alone)
        assert cli(*command, "--variants=first", "--seeds=1") == 0
        alone(*arguments)

    monkeypatch.setattr(launcher.Launcher, "start", start_after_another_command)
    assert cli(*command, "--variants=second", "--seeds=0") == 0
    assert [(row["variant"], row["seed"], row["status"]) for row in results()] == [
        ("first", "1", "finished"),
        ("second", "0", "finished"),
    ]


@pytest.mark.parametrize("stored", (ROOT / "tests/data").glob("study_*"), ids=lambda p: p.name)
def test_a_stored_study_of_each_format_is_still_finished(stored, capsys):
    shutil.copytree(stored, "out")
    assert cli("study", "out/study.yaml", "--run_dir=out") == 0
    assert "1 done already, 0 to go" in capsys.readouterr().out
    (row,), (old,) = results(), results(stored)
    assert row.items() >= old.items()


@pytest.mark.parametrize(("old", "new"), [('"variant"', '"name"'), ('"seed": 0', '"seed": []')])
def test_a_damaged_record_is_named(old, new, capsys):
    shutil.copytree(ROOT / "tests/data/study_format_1", "out")
    Path("out/study.json").write_text(Path("out/study.json").read_text().replace(old, new))
    assert cli("report", "out") == 2
    assert "study.json is damaged" in capsys.readouterr().err


def test_ctrl_c_saves_a_run_also_where_terminate_would_kill_it(monkeypatch):
    monkeypatch.setattr(subprocess.Popen, "terminate", subprocess.Popen.kill)  # as on Windows
    monkeypatch.setattr(launcher, "COMMAND", [sys.executable, "-c", CTRL_C])
    assert cli(*write_study("seeds: [0, 1]\nvariants: {a: {}}"), "--jobs=1") == 130
    assert [row["status"] for row in results()] == ["interrupted", "pending"]
    assert Path("saved").exists()
