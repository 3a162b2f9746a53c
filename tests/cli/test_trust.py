"""A downloaded run's folder runs no code unless it is trusted."""

import gc
import pickle
import shutil
import sys
import threading
from fractions import Fraction
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest
import torch
from helpers import SMALL, checkpoint, cli

from ppo_lightning import PPO, GymRollouts, load_policy
from ppo_lightning.errors import PPOError
from ppo_lightning.workflows.evaluate import evaluate

MARKS = "import pathlib\npathlib.Path(__file__).with_name('ran').touch()\n"
PARTS = f"""{MARKS}
import gymnasium
from ppo_lightning import ActorCritic

gymnasium.registry.pop("Planted-v0", None)
gymnasium.register("Planted-v0", "gymnasium.envs.classic_control:CartPoleEnv")

class Agent(ActorCritic):
    pass
"""
COMMANDS = [
    ["export", "checkpoints/best.ckpt", "--output=../policy.pt2"],
    ["evaluate", ".", "--episodes=1"],
    ["fit", "--ckpt_path", "checkpoints/last.ckpt"],
    ["fit", "--config=config.yaml", "--run_dir=../again"],
    ["fit", "--init_from=.", "--run_dir=../warm"],
]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The user's own folder, with their code and runs/ in it."""
    folder = tmp_path_factory.mktemp("project")
    (folder / "planted.py").write_text(PARTS)
    quiet = ["--trainer.logger=false", "--data.total_steps=32"]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        assert cli("fit", *SMALL, *quiet, "--model.agent=planted.Agent", "--run_dir=runs/a") == 0
    return folder


@pytest.fixture(autouse=True)
def _in_the_download(project, _isolated, monkeypatch):
    shutil.copytree(project / "runs/a", "download")
    shutil.copy(project / "planted.py", "download")
    monkeypatch.chdir("download")
    monkeypatch.setattr(sys, "path", list(sys.path))
    forget_modules()
    yield
    forget_modules()


def forget_modules():
    imported = sys.modules.keys() & {"planted", "download", "download.planted"}
    for name in imported:
        del sys.modules[name]
    if imported:
        gc.collect()  # or the parser finds their classes, and imports them again


def rewrite(agent="ppo_lightning.ActorCritic", **data):
    saved = checkpoint(".")
    saved["ppo_lightning"]["agent"]["class_path"] = agent
    saved["ppo_lightning"]["data"]["init_args"] |= data
    torch.save(saved, "checkpoints/last.ckpt")


@pytest.mark.parametrize("command", COMMANDS, ids=" ".join)
def test_a_module_in_the_runs_folder_is_refused(command, capsys):
    assert cli(*command) == 2
    assert "pass --trust" in capsys.readouterr().err and not Path("ran").exists()


@pytest.mark.parametrize("command", COMMANDS[1:3], ids=" ".join)
def test_trust_allows_it(command):
    assert cli(*command, "--trust") == 0
    assert Path("ran").exists()


def test_a_lone_checkpoint_and_a_studys_run_close_their_folders_too(capsys):
    Path("variant/seed").mkdir(parents=True)
    shutil.copy("checkpoints/best.ckpt", "lone.ckpt")
    shutil.move("checkpoints", "variant/seed")
    Path("metrics.csv").unlink()
    assert cli("evaluate", "lone.ckpt") == 2
    Path("study.json").write_text("{}")
    assert cli("evaluate", "variant/seed") == 2
    assert capsys.readouterr().err.count("pass --trust") == 2 and not Path("ran").exists()


def test_a_config_cannot_trust_itself():
    with Path("config.yaml").open("a") as file:
        file.write("trust: true\n")
    assert cli(*COMMANDS[3]) == 2
    assert not Path("ran").exists()


def test_load_from_checkpoint_refuses_it(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(PPOError, match="trust=True"):
        PPO.load_from_checkpoint("checkpoints/last.ckpt")
    assert not Path("ran").exists()
    agent = PPO.load_from_checkpoint("checkpoints/last.ckpt", trust=True).agent
    assert type(agent).__module__ == "planted"


def test_load_policy_refuses_it_also_as_a_package_of_the_folder_above(monkeypatch):
    rewrite("download.planted.Agent")
    monkeypatch.syspath_prepend(Path.cwd().parent)
    with pytest.raises(PPOError, match="trust=True"):
        load_policy(".")
    assert not Path("ran").exists()
    assert type(load_policy(".", trust=True).agent).__module__ == "download.planted"


@pytest.mark.parametrize(
    "data",
    [
        {"env_id": "planted:Planted-v0"},
        {"wrappers": ["planted.Wrapper"]},
        {"env_id": "colorsys:CartPole-v1"},
        {"env_id": "os.mkdir", "backend": "tensor", "env_kwargs": {"items": {"path": "ran"}}},
    ],
    ids=["an id's module", "a wrapper", "a library's name", "a library's function"],
)
def test_evaluate_refuses_other_ways_to_name_code(data, capsys, monkeypatch):
    rewrite(**data)
    Path("colorsys.py").write_text(MARKS)
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(PPOError, match="trust=True"):
        GymRollouts.load_from_checkpoint("checkpoints/last.ckpt")
    with pytest.raises(PPOError, match="trust=True"):
        evaluate(".")
    assert cli("evaluate", ".") == 2
    assert "pass --trust" in capsys.readouterr().err and not Path("ran").exists()


def test_a_checkpoint_from_an_address_is_not_unpickled(monkeypatch):
    torch.save(checkpoint(".") | {"planted": Fraction(1, 2)}, "served.ckpt")
    monkeypatch.setenv("TORCH_HOME", "cache")
    with HTTPServer(("127.0.0.1", 0), SimpleHTTPRequestHandler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with pytest.raises(pickle.UnpicklingError, match="Fraction"):
            PPO.load_from_checkpoint(f"http://127.0.0.1:{server.server_port}/served.ckpt")


def test_a_project_that_holds_runs_needs_no_trust(project, monkeypatch):
    monkeypatch.chdir(project)
    assert cli("evaluate", "runs/a", "--episodes=1") == 0
