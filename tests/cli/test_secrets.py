"""A secret in the settings reaches the part that needs it, and no file or message."""

import logging
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch
from helpers import SMALL, checkpoint, cli, finish, start
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger

from ppo_lightning import PPO, GymRollouts, ScaleRewards, run_folder

KEY = "sk-0123456789"
TASK = [*SMALL, "--data.total_steps=32", "--data.env_id=guarded.Guarded", "--run_dir=run"]
TASK += ["--report=true"]
LONGER = ["fit", "--run_dir=run", "--resume=auto", "--data.total_steps=64"]
GUARDED = """
from gymnasium.envs.classic_control import CartPoleEnv

class Guarded(CartPoleEnv):
    def __init__(self, api_key):
        if not api_key.startswith("sk-"):
            raise PermissionError(f"{api_key} is not known here")
        super().__init__()
"""


@pytest.fixture(autouse=True)
def _guarded(_isolated, monkeypatch):
    Path("guarded.py").write_text(GUARDED)
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    sys.modules.pop("guarded", None)


def files_with(secret, folder="run"):
    paths = filter(Path.is_file, Path(folder).rglob("*"))
    return [str(path) for path in paths if secret.encode() in path.read_bytes()]


def test_a_typed_secret_is_in_no_file_and_can_be_given_again(capsys, monkeypatch):
    offline = {"WANDB_MODE": "offline", "HOME": str(Path.cwd())}
    output = finish(start("fit", *TASK, f"--data.env_kwargs={{api_key: {KEY}}}", **offline))
    assert output.count("left out of the run's files: data.env_kwargs.api_key") == 1
    assert files_with("--run_dir=run") and Path("run/report.html").exists()
    assert KEY not in output and files_with(KEY) == []

    for command in (LONGER, ["evaluate", "run"]):
        assert cli(*command) == 2
        assert "Set the environment variable PPO_ENV_KWARGS_API_KEY" in capsys.readouterr().err
    assert cli(*LONGER, "--data.env_kwargs.api_key", "sk-rotated") == 0
    assert files_with("sk-rotated") == []
    assert cli("evaluate", "run", "--episodes=1", "--env_kwargs.api_key=sk-again") == 0
    monkeypatch.setenv("PPO_ENV_KWARGS_API_KEY", KEY)
    assert cli("evaluate", "run", "--episodes=1") == 0


def test_a_secret_from_the_environment_is_found_again(monkeypatch):
    monkeypatch.setenv("SIM_KEY", "sk-from-a-variable")
    Path("own.yaml").write_text("report: false\ndata:\n  env_kwargs:\n    api_key: ${env:SIM_KEY}")
    assert cli("fit", "--config=own.yaml", *TASK) == 0
    assert cli(*LONGER) == 0
    assert cli("evaluate", "run/checkpoints/best.ckpt", "--episodes=1") == 0
    assert files_with("sk-from-a-variable") == []


@pytest.mark.parametrize(
    "flags",
    [
        ["--data.env_kwargs.api_key=wrong-one"],
        ["--data.env_id=CartPole-v1", "--data.env_kwargs.api_key", "wrong-two"],
        ["--data.api_key", "wrong-three"],
        ["--model.agent={api_key: wrong-four}"],
        ["--config=bad.yaml"],
    ],
)
def test_no_error_quotes_a_secret(flags, capsys):
    Path("bad.yaml").write_text("password: wrong-five: x")
    assert cli("fit", *TASK, *flags) == 2
    assert "wrong-" not in capsys.readouterr().err


def test_a_run_that_was_stored_with_its_secret_resumes_and_is_rid_of_it():
    assert cli("fit", *TASK, f"--data.env_kwargs.api_key={KEY}", "--report=false") == 0
    saved = checkpoint("run")
    saved["config"] = saved["config"].replace("${env:PPO_ENV_KWARGS_API_KEY}", "sk-stored")
    torch.save(saved, "run/checkpoints/last.ckpt")
    Path("run/config.yaml").write_text(saved["config"])
    assert cli(*LONGER) == 0
    assert files_with("sk-stored") == []


class Judged(ScaleRewards):
    def __init__(self, access_token):
        super().__init__()
        assert access_token == "sk-of-a-transform"


class Remote(PPO):
    def __init__(self, password, **settings):
        super().__init__(**settings)
        self.save_hyperparameters({"judge": Namespace(api_key="of-a-namespace", size=3)})


class Served(GymRollouts):
    def __init__(self, token, **settings):
        super().__init__("guarded.Guarded", num_envs=2, rollout_steps=16, **settings)
        self.save_hyperparameters("token")


def test_from_python_no_secret_reaches_a_checkpoint_or_a_logger(caplog):
    model = Remote("of-the-model", transforms=[Judged("sk-of-a-transform")], minibatch_size=16)
    data = Served("of-the-data", total_steps=32, env_kwargs={"api_key": KEY})
    folder = run_folder("run", logger=CSVLogger("run"), report=False)
    with caplog.at_level(logging.INFO):
        Trainer(accelerator="cpu", **folder).fit(model, data)
    (line,) = (line for line in caplog.messages if "left out of the run's files" in line)
    assert all(name in line for name in ("password", "transforms.0.access_token", "api_key"))
    assert "run/lightning_logs/version_0/hparams.yaml" in files_with("PPO_PASSWORD")
    assert [*map(files_with, (KEY, "of-the-", "of-a-"))] == [[], [], []]
    assert (model.hparams.judge.api_key, data.hparams.token) == ("of-a-namespace", "of-the-data")
