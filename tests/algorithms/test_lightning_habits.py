"""What people who know Lightning do to any module: subclass it, log, monitor, save and load."""

import signal

import numpy as np
import pytest
import torch
from helpers import checkpoint, cli, fit, rows, small_data, small_ppo
from lightning.pytorch import Callback, Trainer

from ppo_lightning import GAE, PPO, ActorCritic, ClipLoss, Flatten, Linear, load_policy, run_folder
from ppo_lightning.errors import SettingError


def fit_in_folder(model, *callbacks, rollouts=2):
    trainer = Trainer(accelerator="cpu", **run_folder("run", callbacks=callbacks))
    trainer.fit(model, small_data(rollouts=rollouts))


class Remembers(Callback):
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}


def test_saved_hyperparameters_and_numpy_state_leave_the_checkpoint_loadable():
    class Saving(PPO):
        def __init__(self, note, **kwargs):
            super().__init__(**kwargs)
            self.save_hyperparameters(logger=False)

    fit_in_folder(Saving(note="kept", estimator=GAE(0.9)), Remembers(np.float64(2)))
    assert checkpoint("run")["hyper_parameters"]["note"] == "kept"
    assert load_policy("run").predict([0, 0, 0, 0]) in (0, 1)


def test_state_that_could_not_be_loaded_is_refused_at_the_first_save():
    with pytest.raises(SettingError, match=r"Remembers\.value is a object"):
        fit_in_folder(small_ppo(), Remembers(object()))


def test_metrics_from_any_hook_reach_the_csv():
    class Records(Callback):
        def on_train_epoch_start(self, trainer, pl_module):
            pl_module.record({"early": torch.tensor(1.0)})

        def on_train_batch_end(self, trainer, pl_module, *_):
            pl_module.log("logged", 2.0)

        def on_train_epoch_end(self, trainer, pl_module):
            pl_module.record({"late": trainer.current_epoch})

    fit_in_folder(small_ppo(), Records())
    found = [(row["early"], row["logged"], row["late"]) for row in rows("run")]
    assert found == [("1.0", "2.0", "0"), ("1.0", "2.0", "1")]


def test_an_overridden_optimiser_logs_its_own_rate_and_refuses_a_schedule():
    class Own(PPO):
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.05)

    assert fit(Own(), small_data())[0]["update/learning_rate"] == 0.05
    with pytest.raises(SettingError, match="overriding configure_optimizers"):
        fit(Own(schedules={"learning_rate": Linear()}), small_data())


def test_load_from_checkpoint_rebuilds_the_agent_and_a_new_coefficient_takes_effect():
    agent = {"hidden_sizes": [8], "activation": "relu"}
    fit_in_folder(small_ppo(agent=ActorCritic(**agent)))
    assert PPO.load_from_checkpoint("run/checkpoints/last.ckpt").agent.activation == "relu"
    model = small_ppo(agent=ActorCritic(**agent), policy_loss=ClipLoss(0.5))
    fit(model, small_data(rollouts=3), ckpt_path="run/checkpoints/last.ckpt")
    assert model.policy_loss.epsilon == 0.5


def test_a_signal_ends_a_script_too():
    class Signals(Callback):
        def on_train_batch_start(self, *_):
            signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit, match="143"):
        fit_in_folder(small_ppo(), Signals(), rollouts=5)
    assert checkpoint("run")["ppo_lightning"]["env_steps"] == 32


def test_a_data_module_with_its_own_constructor_can_be_evaluated(capsys):
    assert cli("fit", "--data=user_parts.Corridors", "--data.length=7", "--run_dir=run") == 0
    assert cli("evaluate", "run", "--episodes=1") == 0
    assert "Mean return 7.00" in capsys.readouterr().out


def test_a_users_encoder_keeps_its_weights():
    class Pretrained(Flatten):
        def build(self, entry):
            self.layer = torch.nn.Linear(2, 2)
            torch.nn.init.constant_(self.layer.weight, 7)
            return super().build(entry)

    agent = ActorCritic(encoders={"observation": Pretrained()})
    agent.build(small_data().spaces, critic=False)
    assert agent.actor_tower.encoders[0].layer.weight.unique().tolist() == [7]
