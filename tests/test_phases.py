"""The papers that need a learner or old rollouts: values worked by hand, resumes and DDP."""

import logging
import math
import warnings

import numpy as np
import pytest
import torch
from gail import GAIL
from geppo import GePPO, LaggedClipLoss, LaggedGAE
from helpers import batches, fit, small_data, small_ppo
from lightning.pytorch import seed_everything
from lightning.pytorch.callbacks import LambdaCallback
from ppg import PPG, JointLoss
from tensordict import TensorDict
from torch.testing import assert_close

from ppo_lightning import PPOWarning

SMALL = {"update_epochs": 2, "minibatch_size": 16}
MODELS = {
    "ppg": lambda: PPG(every=2, epochs=2, **SMALL),
    "geppo": lambda: GePPO(3, estimator=LaggedGAE(), policy_loss=LaggedClipLoss(), **SMALL),
    "gail": lambda: small_ppo(transforms=[GAIL("expert.npz")]),
}


@pytest.fixture(autouse=True)
def _expert():
    np.savez("expert.npz", observations=np.full((5, 3), 0.5), actions=np.full((5, 1), 2.0))


def pendulum(rollouts):
    return small_data("Pendulum-v1", rollouts, env_kwargs={"max_episode_steps": 10})


def row(**columns):
    tensors = {key: torch.tensor([values]) for key, values in columns.items()}
    return TensorDict(tensors, [1, len(next(iter(columns.values())))])


@pytest.mark.parametrize("processes", [1, 2])
@pytest.mark.parametrize("name", MODELS)
def test_it_resumes_exactly_with_equal_processes_and_no_warning(name, processes, caplog):
    def keep(trainer, model):
        trainer.save_checkpoint(f"{model.env_steps // (32 * processes)}.ckpt")
        torch.save(model.state_dict(), f"rank{trainer.global_rank}.pt")

    def train(path=None):
        seed_everything(0, verbose=False)
        parallel = {"devices": 2, "strategy": "ddp_fork"} if processes > 1 else {}
        saving = LambdaCallback(on_train_epoch_end=keep)
        fit(MODELS[name](), pendulum(4 * processes), [saving], path, **parallel)
        first, last = (torch.load(f"rank{rank}.pt") for rank in (0, processes - 1))
        assert_close(first, last, rtol=0, atol=0)
        return first

    with warnings.catch_warnings(), caplog.at_level(logging.INFO):
        warnings.simplefilter("error", PPOWarning)
        assert_close(train(), train("3.ckpt"), rtol=0, atol=0)
    assert processes > 1 or "Resuming at 96 steps, exactly." in caplog.messages


def test_the_joint_loss_is_half_the_squared_error_and_the_weighted_kl():
    loss = JointLoss(features=1, clone=3)
    batch = row(value_target=[1.0, 5], kl=[0.1, 0.2], features=[[0.0], [0]])
    with torch.no_grad():
        loss.before_update(batch)  # a mean of 3 and a deviation of 2, and the value stays 0
    assert loss(batch)["loss"][0].tolist() == pytest.approx([0.125 + 0.3, 3.125 + 0.6])


def test_the_auxiliary_phase_fits_the_actors_value_and_its_penalty_holds_the_policy():
    def phase(clone):
        seed_everything(0, verbose=False)
        model = PPG(every=2, epochs=30, **SMALL)
        model.auxiliary.objectives["joint"].clone.fill_(clone)
        model.auxiliary.learning_rate.fill_(3e-3)
        first, second = fit(model, pendulum(2))
        assert "auxiliary/joint/kl" not in first
        assert model.auxiliary.objectives["joint"].head.layer.weight.any()
        return second["auxiliary/joint/kl"]

    assert phase(100) < phase(0) / 3


def test_geppo_clips_around_the_lag():
    steps = row(lag=[2.0] * 3, log_ratio=[math.log(1.5)] * 2 + [0], advantage=[1.0, -1, 1])
    assert LaggedClipLoss(0.1)(steps)["loss"][0].tolist() == pytest.approx([-2.1, 3, -2])


def test_geppos_advantages_are_v_traces():
    never, zeros = [False] * 4, [0.0] * 4
    steps = row(reward=[1.0, 2, 4, 8], lag=[0.5, 3, 0.25, 0.5], old_value=zeros, next_value=zeros)
    steps = LaggedGAE(0.5, 1)(steps.update(row(done=never, terminated=never)))
    assert steps["advantage"].tolist() == [[2.375, 2.75, 6, 8]]
    assert steps["value_target"].tolist() == [[1.1875, 2.75, 1.5, 4]]


def test_geppo_trains_on_the_last_rollouts_and_counts_each_once():
    model = MODELS["geppo"]()
    rows = fit(model, pendulum(5))
    assert model.trainer.global_step == 2 * 2 * (1 + 2 + 3 + 3 + 3)
    assert max(row["policy/first_ratio_error"] for row in rows) < 1e-5
    assert model.env_steps == model.agent.normalizers[0].moments.samples == 160


def test_gails_reward_is_minus_the_log_of_one_less_the_experts_chance():
    model, data = small_ppo(transforms=[GAIL("expert.npz", learning_rate=0)]), pendulum(1)
    model.build(data)
    last = model.transforms[0].learner.objectives["discriminator"].logit[-1]
    torch.nn.init.zeros_(last.weight)
    torch.nn.init.constant_(last.bias, math.log(3))  # so D is 3/4
    assert_close(batches(model, data)[0]["reward"], torch.full([2, 16], math.log(4)))
    loss = model.metrics["gail/learner/discriminator/loss"]
    assert loss == pytest.approx(-math.log(3 / 4) - math.log(1 / 4))


def test_gails_discriminator_learns_with_its_own_optimiser_alone():
    model = small_ppo(transforms=[GAIL("expert.npz", learning_rate=0.05)], learning_rate=0)
    rows = fit(model, pendulum(12))
    key = "gail/learner/discriminator/loss"
    assert rows[-1][key] < rows[0][key] / 2
    moved = {id(p) for group in model.trainer.optimizers[0].param_groups for p in group["params"]}
    assert moved == set(map(id, model.agent.parameters()))
    assert model.trainer.global_step == 12 * 4
