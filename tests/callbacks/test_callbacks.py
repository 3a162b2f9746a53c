import warnings
from pathlib import Path

import filelock
import pytest
import torch
from helpers import SMALL, checkpoint, cli, fit, rows, small_data, small_ppo
from lightning.pytorch import Trainer
from toy_envs import Counter, Masked
from user_parts import ForgetsMask

from ppo_lightning import ActorCritic, run_folder
from ppo_lightning.callbacks import HealthChecks
from ppo_lightning.errors import PPOWarning, SettingError


@pytest.mark.parametrize(
    ("settings", "data", "words"),
    [
        ({"agent": ForgetsMask()}, small_data(Masked), "acts and scores differently"),
        ({"learning_rate": 0.5}, small_data(Counter), "KL has exploded"),
        (
            {"agent": ActorCritic(initial_log_std=-6), "learning_rate": 0},
            small_data(Counter, 4),
            "Entropy has collapsed",
        ),
        ({}, small_data("Pendulum-v1"), "No episode has finished"),
        ({}, small_data(Counter, info_keys=["sucess"]), "'sucess'"),
    ],
)
def test_each_health_check_warns_once(settings, data, words):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit(small_ppo(**settings), data, [HealthChecks()])
    assert sum(w.category is PPOWarning and words in str(w.message) for w in caught) == 1


def test_evaluation_changes_no_weight_and_picks_the_best_checkpoint():
    command = ["fit", *SMALL, "--data.env_id=toy_envs:GlobalDice-v0", "--data.total_steps=320"]
    assert cli(*command, "--run_dir=plain") == 0
    assert cli(*command, "--run_dir=evaluated", "--eval_every=100", "--eval_episodes=3") == 0
    torch.testing.assert_close(
        *(checkpoint(run)["state_dict"] for run in ("plain", "evaluated")), rtol=0, atol=0
    )
    assert [row["env_steps"] for row in rows("evaluated") if row["eval/return"]] == [
        "128",
        "224",
        "320",
    ]
    evaluated = [row for row in rows("evaluated") if row["eval/return"]]
    best = max(reversed(evaluated), key=lambda row: float(row["eval/return"]))
    assert checkpoint("evaluated", "best")["ppo_lightning"]["env_steps"] == int(best["env_steps"])


def test_a_run_on_an_environment_class_can_be_evaluated(capsys):
    Trainer(accelerator="cpu", **run_folder("run")).fit(small_ppo(), small_data(Counter))
    assert cli("evaluate", "run", "--episodes=2") == 0
    assert "Mean return 2.50" in capsys.readouterr().out


def test_a_second_process_cannot_train_in_the_same_folder(monkeypatch):
    monkeypatch.setattr("ppo_lightning.storage.claim.PATIENCE_SECONDS", 0)
    with filelock.FileLock(Path("run/.lock")), pytest.raises(SettingError, match="another process"):
        Trainer(accelerator="cpu", **run_folder("run")).fit(small_ppo(), small_data())


def test_a_plain_trainer_gets_the_same_folder_and_resumes_in_it():
    Trainer(accelerator="cpu", **run_folder("run")).fit(small_ppo(), small_data())
    with pytest.raises(SettingError, match="already holds a run"):
        run_folder("run")
    with pytest.raises(SettingError, match="ckpt_path"):
        Trainer(accelerator="cpu", **run_folder("run", resume=True)).fit(small_ppo(), small_data())
    trainer = Trainer(accelerator="cpu", **run_folder("run", resume=True))
    trainer.fit(small_ppo(), small_data(rollouts=3), ckpt_path="run/checkpoints/last.ckpt")
    assert [row["env_steps"] for row in rows("run")] == ["32", "64", "96"]
    assert "CartPole-v1" in Path("run/config.yaml").read_text()
    assert cli("evaluate", "run", "--episodes=1") == 0
