"""``hparams`` and ``load_from_checkpoint`` give back the same parts and settings."""

import functools
import json
from pathlib import Path

import pytest
import torch
import yaml
from custom_objective import QuadraticPenalty
from helpers import ROOT, SMALL, cli, fit, small_data, small_ppo
from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger
from user_parts import Returns

from ppo_lightning import (
    GAE,
    PPO,
    TRPO,
    ActorCritic,
    AdaptiveKLLoss,
    EntropyBonus,
    GymRollouts,
    Linear,
    NStep,
    PPOWarning,
    ScaleRewards,
    load_policy,
    run_folder,
)
from ppo_lightning.errors import SettingError

pytestmark = pytest.mark.filterwarnings("error::ppo_lightning.PPOWarning")
LAST = "run/checkpoints/last.ckpt"


def unusual():
    return small_ppo(
        agent=ActorCritic(hidden_sizes=[5], activation="relu"),
        transforms=[ScaleRewards()],
        estimator=GAE(0.5, 0.25),
        policy_loss=AdaptiveKLLoss(target_kl=0.3),
        entropy=None,
        extra_objectives={"drift": QuadraticPenalty(0.125)},
        optimizer=functools.partial(torch.optim.AdamW, betas=(0.5, 0.75)),
        schedules={"learning_rate": Linear()},
        max_kl=3.0,
    )


def train(model, rollouts=2):
    folder = run_folder("run", logger=False, report=False)
    Trainer(accelerator="cpu", **folder).fit(model, small_data(rollouts=rollouts))
    return model


def assert_unusual(model):
    assert (model.estimator.gamma, model.estimator.gae_lambda) == (0.5, 0.25)
    assert (model.agent.activation, model.entropy, model.max_kl) == ("relu", None, 3)
    assert list(map(type, model.transforms)) == [ScaleRewards]
    assert type(model.policy_loss) is AdaptiveKLLoss and model.policy_loss.target_kl == 0.3
    assert model.extra_objectives["drift"].strength == 0.125
    assert type(model.schedules["learning_rate"]) is Linear
    made = model.optimizer([torch.nn.Parameter(torch.ones(1))])
    assert type(made) is torch.optim.AdamW and tuple(made.defaults["betas"]) == (0.5, 0.75)


def test_both_checkpoints_give_back_every_part_and_setting():
    trained = train(unusual())
    for name in ("best", "last"):
        loaded = PPO.load_from_checkpoint(f"run/checkpoints/{name}.ckpt")
        assert_unusual(loaded)
        assert loaded.hparams == trained.hparams
    torch.testing.assert_close(loaded.state_dict(), trained.state_dict(), rtol=0, atol=0)
    assert GymRollouts.load_from_checkpoint(LAST, num_envs=3).rollout_steps == 16


def test_hparams_are_plain_data_that_the_constructor_takes_and_loggers_write():
    json.dumps(unusual().hparams)
    assert_unusual(PPO(**unusual().hparams))
    fit(unusual(), small_data(), logger=CSVLogger(".", name="", version="log"))
    written = yaml.unsafe_load(Path("log/hparams.yaml").read_text())
    assert written["estimator"]["init_args"] == {"gamma": 0.5, "gae_lambda": 0.25}


def test_a_loaded_model_continues_as_the_run_would_have():
    whole = unusual()
    fit(whole, small_data(rollouts=4))
    folder = run_folder("run", logger=False, report=False)
    Trainer(accelerator="cpu", max_epochs=2, **folder).fit(unusual(), small_data(rollouts=4))
    loaded = PPO.load_from_checkpoint(LAST)
    fit(loaded, GymRollouts.load_from_checkpoint(LAST), ckpt_path=LAST)
    torch.testing.assert_close(loaded.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_what_was_assigned_is_saved_and_a_keyword_replaces_it():
    model = small_ppo()
    model.estimator, model.entropy, model.update_epochs = NStep(n=3), EntropyBonus(0.25), 1
    train(model)
    loaded = PPO.load_from_checkpoint(LAST)
    assert (type(loaded.estimator), loaded.entropy.weight, loaded.update_epochs) == (NStep, 0.25, 1)
    loaded = PPO.load_from_checkpoint(LAST, entropy=EntropyBonus(0.5), update_epochs=7)
    assert (type(loaded.estimator), loaded.entropy.weight, loaded.update_epochs) == (NStep, 0.5, 7)
    with pytest.raises(SettingError, match="do not fit these components"):
        PPO.load_from_checkpoint(LAST, agent=ActorCritic(hidden_sizes=[3]))


class Discounted(PPO):
    def __init__(self, horizon=100, **kwargs):
        super().__init__(estimator=GAE(1 - 1 / horizon), **kwargs)
        self.save_hyperparameters()


def test_a_subclass_comes_back_with_its_own_arguments():
    train(Discounted(horizon=4, update_epochs=1))
    loaded = Discounted.load_from_checkpoint(LAST)
    assert (loaded.hparams.horizon, loaded.estimator.gamma, loaded.update_epochs) == (4, 0.75, 1)
    assert Discounted.load_from_checkpoint(LAST, horizon=2).estimator.gamma == 0.5
    assert load_policy("run").predict([0, 0, 0, 0]) in (0, 1)


def test_a_run_of_the_command_line_loads_in_python():
    flags = [flag for flag in SMALL if "update_epochs" not in flag]
    flags += ["--data.total_steps=128", "--run_dir=run", "--report=false"]
    assert cli("fit", "--model=TRPO", "--model.max_kl=0.5", "--model.update_epochs=1", *flags) == 0
    loaded = TRPO.load_from_checkpoint(LAST)
    assert (loaded.trust_region.max_kl, loaded.update_epochs) == (0.5, 1)


def test_a_part_that_cannot_be_saved_is_named_on_loading():
    def loss(batch):
        return {"loss": -batch["log_prob"]}

    train(small_ppo(extra_objectives={"own": Returns(loss)}))
    with pytest.warns(PPOWarning, match="cannot give back extra_objectives"):
        PPO.load_from_checkpoint(LAST)
    assert (
        "own" in PPO.load_from_checkpoint(LAST, extra_objectives={"own": Returns(loss)}).objectives
    )


def test_checkpoints_of_the_first_release_give_what_they_hold():
    stored = ROOT / "tests/data/release_1"
    config = yaml.safe_load((stored / "plain/config.yaml").read_text())["model"]["init_args"]
    loaded = PPO.load_from_checkpoint(stored / "plain/checkpoints/last.ckpt")
    assert list(map(type, loaded.transforms)) == [ScaleRewards]
    assert loaded.minibatch_size == config["minibatch_size"] != PPO().minibatch_size
    with pytest.warns(PPOWarning, match="saved only the agent's settings"):
        loaded = PPO.load_from_checkpoint(stored / "from_python/checkpoints/last.ckpt")
    assert list(loaded.agent.hidden_sizes) == [4]


def test_editing_hparams_is_reported():
    model = small_ppo()
    model.hparams.learning_rate = 0.5
    with pytest.warns(PPOWarning, match="set model.learning_rate"):
        fit(model, small_data())
