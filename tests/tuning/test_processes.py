import json
import os
import subprocess
from pathlib import Path

import forked
from helpers import cli, finish, rows, start, wait_for_rows

from ppo_lightning.studies.launcher import Launcher

SMALL = ["--data.num_envs=2", "--data.rollout_steps=16", "--model.update_epochs=1"]
GATE = """
import os
from gymnasium.envs.classic_control import CartPoleEnv

class Gate(CartPoleEnv):
    def __init__(self, api_key):
        super().__init__()
        assert api_key == "hunter2-key"
        self.steps = 0

    def step(self, action):
        self.steps += 1
        if self.steps == 20 and "TUNER" in os.environ and "trial-1" in os.environ["WANDB_NAME"]:
            os.kill(int(open(os.environ.pop("TUNER")).read()), 9)
        return super().step(action)
"""


def test_a_killed_search_goes_on_and_its_best_config_trains_with_no_secret_stored(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", forked.Popen)
    monkeypatch.setattr("ppo_lightning.studies.claims.PATIENCE_SECONDS", 60)  # for runs to save
    Path("kills_its_tuner.py").write_text(GATE)
    command = ["tune", "--run_dir=out", "--trials=2", "--top=1", "--seeds=2", "--jobs=2", *SMALL]
    command += ["--data.env_id=kills_its_tuner.Gate", "--data.env_kwargs.api_key", "hunter2-key"]
    command += ["--data.total_steps=96", "--trainer.logger=false"]
    tuner = start(*command, TUNER="pid")
    Path("pid").write_text(str(tuner.pid))
    finish(tuner, -9)
    before = json.loads(Path("out/tuning.json").read_text())["trials"][1]
    assert before["status"] == "interrupted"

    assert cli(*command) == 0
    record = json.loads(Path("out/tuning.json").read_text())
    assert [run["status"] for run in record["trials"] + record["reruns"]] == ["finished"] * 6
    after, logged = record["trials"][1], rows(Path("out", before["folder"]))
    assert after["point"] == before["point"]
    assert after["final"] == {"episode/return": float(logged[-1]["episode/return"])}
    files = [path for path in Path("out").rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []

    os.environ["PPO_ENV_KWARGS_API_KEY"] = "hunter2-key"
    assert cli("fit", "--config=out/best.yaml", "--run_dir=final", "--report=false") == 0
    assert float(rows("final")[-1]["env_steps"]) == 96


def test_a_cancelled_run_saves_itself_and_leaves_its_launcher_to_the_next(monkeypatch):
    monkeypatch.setattr(subprocess, "Popen", forked.Popen)
    launcher, fit = (
        Launcher(os.environ),
        ["fit", *SMALL, "--report=false", "--trainer.logger=false"],
    )
    launcher.start([*fit, "--run_dir=long", "--data.total_steps=19000"], {}, Path("log.txt"))
    process = launcher.process
    wait_for_rows(process, "long", 1)
    launcher.cancel()
    assert launcher.wait() == 143 and Path("long/checkpoints/last.ckpt").exists()
    launcher.cancel()  # too late for its run
    launcher.start([*fit, "--run_dir=short", "--data.total_steps=32"], {}, Path("log.txt"))
    assert launcher.wait() == 0 and launcher.process is process
    launcher.close()
