"""The workspace and the sweep, as far as they go without W&B's server."""

import json
import sys
from pathlib import Path

import pytest
import yaml
from helpers import SMALL, cli, finish, python, rows
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args
from wandb.sdk.lib.config_util import save_config_file_from_dict
from wandb_files import logged_records

from ppo_lightning.reports.dashboard import make_workspace
from ppo_lightning.storage.config_files import SHIPPED


def test_each_panel_names_a_metric_that_a_run_logs():
    flags = ["fit", *SMALL, "--data.total_steps=128", "--eval_every=128", "--eval_episodes=1"]
    logged = set()
    for loss in ("ClipLoss", "AdaptiveKLLoss"):
        assert cli(*flags, f"--model.policy_loss={loss}", f"--run_dir={loss}") == 0
        logged |= {key for key, value in rows(loss)[-1].items() if value}
    workspace = make_workspace("team", "project", "PPO")
    spec = json.loads(workspace._to_model().spec.model_dump_json(by_alias=True))["section"]
    sections = spec["panelBankConfig"]["sections"]
    assert [section["name"] for section in sections] == ["Return", "Policy", "Value", "Speed"]
    for panel in (panel["config"] for section in sections for panel in section["panels"]):
        assert panel["xAxis"] == "env_steps" and logged.issuperset(panel["metrics"])
    groups = [group["name"] for group in spec["runSets"][0]["grouping"]]
    assert [name.removesuffix(".value") for name in groups] == ["env_id", "variant"]


def test_offline_it_can_only_list_its_panels(capsys):
    assert cli("dashboard", "--dry_run") == 0
    assert "Return: episode/return" in capsys.readouterr().out
    assert cli("dashboard") == 2
    assert "wandb login" in capsys.readouterr().err


@pytest.mark.parametrize(("rate", "status"), [(0.001, 0), (1e30, 3)])
def test_a_sweeps_trial_takes_its_id_and_reports_how_it_ended(rate, status):
    """The command and the variables are made as W&B's agent makes them."""
    sweep = yaml.safe_load((SHIPPED / "sweeps/cartpole.yaml").read_text())
    drawn = {key: {"value": own.get("values", [0])[0]} for key, own in sweep["parameters"].items()}
    drawn |= {"model.learning_rate": {"value": rate}, "data.total_steps": {"value": 512}}
    save_config_file_from_dict("wandb/trial.yaml", drawn)
    macros = create_sweep_command_args({"args": drawn})
    macros |= {"env": ["env"], "interpreter": [sys.executable], "program": [sweep["program"]]}
    command = [word for item in sweep["command"] for word in macros.get(item[2:-1], [item])]
    variables = {"WANDB_SWEEP_ID": "s1", "WANDB_RUN_ID": "trial7", "WANDB_MODE": "offline"}
    variables["WANDB_SWEEP_PARAM_PATH"] = "wandb/trial.yaml"
    assert command[:2] == ["env", sys.executable]
    finish(python(*command[2:], **variables), status)
    (folder,) = Path("runs").glob("*-trial7")
    logged = logged_records(folder)
    assert {(r.run.run_id, r.run.sweep_id) for r in logged if r.HasField("run")} == {
        ("trial7", "s1")
    }
    assert [bool(r.exit.exit_code) for r in logged if r.HasField("exit")] == [bool(status)]
    assert status or sweep["metric"]["name"] in rows(folder)[-1]
