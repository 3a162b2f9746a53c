import sys
import traceback
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import SMALL, checkpoint, cli, fit
from torch.testing import assert_close

from ppo_lightning import FixedKLLoss, PPOError, PPOWarning, from_config


def test_a_runs_config_trains_to_the_commands_weights_and_can_be_started_from():
    assert cli("fit", *SMALL, "--data.total_steps=32", "--run_dir=run") == 0
    files, trained = set(Path().rglob("*")), checkpoint("run")["state_dict"]
    model, data = from_config(Path("run/config.yaml"))
    assert data.trainer is None and set(Path().rglob("*")) == files
    fit(model, data)
    assert_close(model.state_dict(), trained, rtol=0, atol=0)

    model, data = from_config([], {"init_from": Path("run")})
    assert data.rollout_steps == 16
    assert_close(model.state_dict(), trained, rtol=0, atol=0)
    with pytest.raises(PPOError, match="continues no run"):
        from_config([], {"ckpt_path": "run"})


def test_later_configs_and_then_overrides_win_and_the_scripts_seed_stays():
    Path("mine.yaml").write_text("data: {num_envs: 3, rollout_steps: 5}")
    kwargs = {"g": 10.0, "text": "1e3", "pair": (1, 2)}
    overrides = {"data.rollout_steps": np.int64(7), "data.total_steps": 1e6}
    overrides |= {"data.env_kwargs": kwargs, "model.learning_rate": 1e-5}
    overrides |= {"model.policy_loss": FixedKLLoss, "model.policy_loss.beta": 3.0}
    model, data = from_config(["pendulum", "mine.yaml"], overrides)
    assert (data.env_id, data.num_envs, data.rollout_steps) == ("Pendulum-v1", 3, 7)
    assert data.total_steps == 1_000_000 and model.learning_rate == 1e-5
    assert repr(data.env_kwargs) == "{'g': 10.0, 'text': '1e3', 'pair': [1, 2]}"
    assert isinstance(model.policy_loss, FixedKLLoss) and model.policy_loss.beta == 3
    assert torch.initial_seed() == 0


def test_settings_for_a_trainer_are_named_in_a_warning():
    given = {"trainer.precision": "bf16-mixed", "trainer.logger": False, "eval_every": 9}
    with pytest.warns(PPOWarning, match=r"no effect: trainer.precision, eval_every\. "):
        from_config([], given)


@pytest.mark.parametrize(
    ("name", "value"), [("model.learning_rate", -1), ("data.num_env", 1), ("config", "cartpol")]
)
def test_an_error_is_the_commands(name, value, capsys):
    assert cli("fit", f"--{name}={value}") == 2
    with pytest.raises(PPOError) as raised:
        from_config([], {name: value})
    assert capsys.readouterr().err.endswith(f"error: {raised.value}\n")


def test_an_object_is_no_override():
    with pytest.raises(PPOError, match=r"model.policy_loss: .* is a FixedKLLoss"):
        from_config([], {"model.policy_loss": FixedKLLoss()})


def test_a_secret_is_read_from_its_variable_and_is_in_no_traceback(monkeypatch):
    monkeypatch.setenv("SIM_KEY", secret := "opensesame")
    _, data = from_config([], {"data.env_kwargs.api_key": "${env:SIM_KEY}"})
    assert data.env_kwargs == {"api_key": secret}
    with pytest.raises(PPOError) as raised:
        from_config([], {"data.num_envs": {"api_key": secret}})
    assert secret not in "".join(traceback.format_exception(raised.value))


def test_an_environment_in_a_runs_own_folder_needs_trust(monkeypatch):
    Path("run").mkdir()
    Path("run/metrics.csv").touch()
    Path("run/config.yaml").write_text("data: {env_id: downloaded_envs.Counter}")
    Path("run/downloaded_envs.py").write_text("from toy_envs import Counter")
    monkeypatch.syspath_prepend("run")
    with pytest.raises(PPOError, match="trust=True"):
        from_config("run/config.yaml")
    assert "downloaded_envs" not in sys.modules
    model, _ = from_config("run/config.yaml", trust=True)
    assert model.trust and sys.modules.pop("downloaded_envs")
