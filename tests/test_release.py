"""What users stored with the first release, and the programs that they wrote against it."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
from helpers import ROOT, checkpoint, cli, rows
from lightning.pytorch import Trainer

from ppo_lightning import GAE, PPO, ActorCritic, GymRollouts, load_policy, run_folder
from ppo_lightning.workflows.evaluate import evaluate

STORED = ROOT / "tests/data/release_1"
RUNS = sorted(path.parent.name for path in STORED.glob("*/final_weights.pt"))


@pytest.fixture
def stored(monkeypatch):
    """A copy of the stored files as the working directory, with the user's code importable."""
    shutil.copytree(STORED, ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(STORED)


def expected(run):
    return json.loads(Path(run, "expected.json").read_text())


def assert_rows_as_released(run, released):
    """Equal but for rounding, which differs between CPUs."""
    for row, old in zip(rows(run), released, strict=True):
        keys = [key for key in old if old[key] and not key.startswith("time/")]
        numbers = [{key: float(cells[key]) for key in keys} for cells in (row, old)]
        assert numbers[0] == pytest.approx(numbers[1], rel=2e-3, abs=2e-4)


def assert_ends_as_released(run, name):
    assert_rows_as_released(run, expected(name)["rows"])
    weights, released = checkpoint(run)["state_dict"], torch.load(f"{name}/final_weights.pt")
    assert weights.keys() == released.keys()
    torch.testing.assert_close(weights, released, rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_acts_resumes_and_repeats_as_it_did(name, stored, caplog):
    short = {} if name == "language" else {"env_kwargs": {"max_episode_steps": 200}}
    returns = evaluate(name, episodes=2, sample=True, **short)["returns"]
    assert returns == pytest.approx(expected(name)["evaluated"], rel=1e-3)

    whole = "--trainer.max_epochs=-1"
    assert cli("fit", f"--config={name}/config.yaml", "--run_dir=again", whole) == 0
    assert_ends_as_released("again", name)

    with caplog.at_level(logging.INFO):
        assert cli("fit", f"--run_dir={name}", "--resume=auto", whole) == 0
    assert [line for line in caplog.messages if line.endswith("steps, exactly.")]
    assert_ends_as_released(name, name)


def test_a_run_made_in_python_acts_and_resumes(stored, caplog):
    known = expected("from_python")
    action = load_policy("from_python").predict(known["observation"])
    assert action.tolist() == pytest.approx(known["action"], abs=1e-5)
    model = PPO(agent=ActorCritic(hidden_sizes=[4]), estimator=GAE(0.5), minibatch_size=16)
    data = GymRollouts("Pendulum-v1", num_envs=2, rollout_steps=16, total_steps=128)
    trainer = Trainer(accelerator="cpu", **run_folder("from_python", resume=True))
    with caplog.at_level(logging.INFO):
        trainer.fit(model, data, ckpt_path="from_python/checkpoints/last.ckpt")
    assert "Resuming at 64 steps, exactly." in caplog.messages
    assert [row["env_steps"] for row in rows("from_python")] == ["32", "64", "96", "128"]


def test_a_stored_study_does_only_what_is_missing(stored, capsys):
    assert cli("study", "study/study.yaml", "--run_dir=study") == 0
    assert "1 done already, 1 to go" in capsys.readouterr().out
    (run,) = Path("study").glob("runs/*/*/seed-1")
    assert "Resuming at 64 steps, exactly." in (run / "log.txt").read_text()
    assert_rows_as_released(run, expected("study")["rows"])
