"""What users stored with each release, and the programs that they wrote against it."""

import json
import logging
import shutil
from pathlib import Path

import forked
import pytest
import torch
from helpers import ROOT, checkpoint, cli, rows
from lightning.pytorch import Trainer

from ppo_lightning import GAE, PPO, ActorCritic, GymRollouts, load_policy, run_folder
from ppo_lightning.workflows.evaluate import evaluate

DATA = ROOT / "tests/data"
RUNS = sorted(path.parent.name for path in (DATA / "release_1").glob("*/final_weights.pt"))
WHOLE = "--trainer.max_epochs=-1"


def open_release(number, monkeypatch):
    """A copy of the stored files as the working directory, with the user's code importable."""
    shutil.copytree(DATA / f"release_{number}", ".", dirs_exist_ok=True)
    monkeypatch.syspath_prepend(DATA / f"release_{number}")


@pytest.fixture
def stored(monkeypatch):
    open_release(1, monkeypatch)


@pytest.fixture
def second(monkeypatch, caplog):
    open_release(2, monkeypatch)
    caplog.set_level(logging.INFO)
    return lambda: [line for line in caplog.messages if line.startswith("Resuming")][-1]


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
    assert weights.pop("streams.cost.unit", 1) == 1
    weights = {name: each for name, each in weights.items() if not name.endswith(".reach")}
    torch.testing.assert_close(weights, released, rtol=2e-3, atol=2e-4, check_dtype=False)


@pytest.mark.parametrize("name", RUNS)
def test_a_stored_run_acts_resumes_and_repeats_as_it_did(name, stored, caplog):
    short = {} if name == "language" else {"env_kwargs": {"max_episode_steps": 200}}
    returns = evaluate(name, episodes=2, sample=True, **short)["returns"]
    assert returns == pytest.approx(expected(name)["evaluated"], rel=1e-3)

    assert (
        cli("fit", f"--config={name}/config.yaml", "--run_dir=again", "--report=false", WHOLE) == 0
    )
    assert_ends_as_released("again", name)

    with caplog.at_level(logging.INFO):
        assert cli("fit", f"--run_dir={name}", "--resume=auto", WHOLE) == 0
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


def resume_second(name):
    returns = evaluate(name, episodes=2, sample=True)["returns"]
    assert returns == pytest.approx(expected(name)["evaluated"], rel=1e-3)
    assert cli("fit", f"--run_dir={name}", "--resume=auto", WHOLE) == 0


@pytest.mark.parametrize("name", ["streams", "attention", "imitation", "tensor", "grpo"])
def test_a_run_of_the_second_release_acts_and_ends_as_it_did(name, second):
    resume_second(name)
    assert second().endswith("steps, exactly.")
    assert_ends_as_released(name, name)


@pytest.mark.parametrize(
    ("name", "how"),
    [
        ("self_play", "steps, exactly."),
        ("teams", "steps, exactly."),
        ("vector", "not exactly: episodes restart"),
        ("attribute", "not exactly: an earlier release did not save Fading.bonus."),
    ],
)
def test_one_whose_numbers_were_wrong_or_not_saved_keeps_its_rows_and_goes_on(name, how, second):
    before = rows(name)
    resume_second(name)
    assert how in second()
    assert [{key: row[key] for key in before[0]} for row in rows(name)[:2]] == before
    assert len(rows(name)) > 2


def test_a_script_that_says_only_ppo_resumes_under_the_old_defaults_again_and_again(second):
    def data():
        return GymRollouts("Pendulum-v1", num_envs=2, rollout_steps=16, total_steps=128)

    last = "defaults/checkpoints/last.ckpt"
    for epochs in (3, 4):
        folder = run_folder("defaults", resume=True, report=False)
        Trainer(accelerator="cpu", max_epochs=epochs, **folder).fit(PPO(), data(), ckpt_path=last)
        assert second().endswith("steps, exactly.")
    assert_rows_as_released("defaults", expected("defaults")["rows"])
    assert type(load_policy("defaults").agent.critic_output) is torch.nn.Linear


def test_a_stored_study_does_only_what_is_missing(stored, capsys, monkeypatch):
    monkeypatch.setattr("subprocess.Popen", forked.Popen)
    assert cli("study", "study/study.yaml", "--run_dir=study") == 0
    assert "1 done already, 1 to go" in capsys.readouterr().out
    (run,) = Path("study").glob("runs/*/*/seed-1")
    assert "Resuming at 64 steps, exactly." in (run / "log.txt").read_text()
    assert_rows_as_released(run, expected("study")["rows"])


def test_a_config_that_names_a_module_of_the_first_release_trains():
    Path("old.yaml").write_text("model: {class_path: ppo_lightning.trpo.TRPO}")
    sizes = ["--data.rollout_steps=4", "--data.total_steps=1", "--report=false"]
    assert cli("fit", "--config=old.yaml", "--run_dir=run", *sizes) == 0
    assert "trust_region/step_share" in rows("run")[0]
