import math

import pytest
import torch
from helpers import SMALL, assert_same_run, batches, cli, fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close

from ppo_lightning import ActorCritic, HoldNoise, Linear
from ppo_lightning.errors import SettingError


@pytest.fixture(scope="module")
def hopper():
    agent = ActorCritic(initial_log_std=-0.5)
    agent.build_for(small_data("Hopper-v5").spaces, critic=False)
    return agent


@given(st.lists(st.floats(-3, 3), min_size=3, max_size=3), st.floats(0.01, 5))
def test_it_sets_the_geometric_mean_and_keeps_the_ratios(hopper, log_std, share):
    hold, head, before = HoldNoise(share), hopper.heads.heads[0], torch.tensor(log_std)
    hold.bind_to("hold_noise", hopper)
    with torch.no_grad():
        head.log_std.copy_(before)
        hold.adapt({})
    assert head.log_std.exp().prod().item() ** (1 / 3) == pytest.approx(share / math.e**0.5, 1e-4)
    assert_close(head.log_std.diff(), before.diff())


def test_each_rollout_acts_with_the_share_that_the_last_update_had():
    schedules = {"hold_noise/share": Linear(until=0.5)}
    agent = ActorCritic(initial_log_std=-0.5)
    model = small_ppo(agent=agent, transforms=[HoldNoise()], schedules=schedules)
    played = batches(model, small_data("Pendulum-v1", rollouts=4))
    shares = [(batch["old_distribution"][0, 0, 1] + 0.5).exp().item() for batch in played]
    assert shares == pytest.approx([1, 1, 0.5, 1e-3], 1e-4)
    assert model.metrics["policy/first_ratio_error"] < 1e-2


def test_a_frozen_deviation_stays():
    def freeze(_, model):
        model.agent.heads.heads[0].log_std.requires_grad_(False)

    model = small_ppo(transforms=[HoldNoise(0.5)])
    fit(model, small_data("Pendulum-v1", rollouts=1), [LambdaCallback(on_train_start=freeze)])
    assert model.agent.heads.heads[0].log_std.tolist() == [0]


def test_it_needs_a_gaussian_head():
    with pytest.raises(SettingError, match="Box actions"):
        fit(small_ppo(transforms=[HoldNoise()]), small_data())


@pytest.mark.parametrize(
    "flags",
    [
        ["--config=mujoco"],
        ["--model=TRPO", "--model.transforms=[HoldNoise]", "--model.agent.memory=gru"],
    ],
    ids=["mujoco", "TRPO with memory"],
)
def test_a_resume_is_exact(flags):
    """The test of all pairs has no Box actions."""
    command = ["fit", *flags, *SMALL, "--data.env_id=Pendulum-v1", "--data.total_steps=96"]
    assert cli(*command, "--run_dir=whole") == 0
    assert cli(*command, "--run_dir=parts", "--trainer.max_epochs=2") == 0
    assert cli(*command, "--run_dir=parts", "--resume=auto", "--trainer.max_epochs=-1") == 0
    assert_same_run("whole", "parts")
