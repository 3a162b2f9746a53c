"""The part that is assigned to a slot is the part that trains."""

import pytest
import torch
from custom_objective import QuadraticPenalty
from helpers import fit, small_data, small_ppo

from ppo_lightning import (
    GAE,
    PPO,
    ActorCritic,
    EntropyBonus,
    FixedKLLoss,
    Linear,
    MonteCarlo,
    PPOWarning,
    ScaleRewards,
    ValueLoss,
)
from ppo_lightning.errors import SettingError

PARTS = {
    "agent": lambda: ActorCritic(hidden_sizes=[3]),
    "transforms": lambda: [ScaleRewards()],
    "estimator": lambda: GAE(0.5),
    "policy_loss": FixedKLLoss,
    "value_loss": lambda: ValueLoss(weight=3),
    "entropy": lambda: EntropyBonus(0.5),
    "extra_objectives": lambda: {"drift": QuadraticPenalty()},
    "optimizer": lambda: torch.optim.RMSprop,
    "schedules": lambda: {"entropy/weight": Linear(), "learning_rate": Linear()},
    "max_grad_norm": lambda: 1e-7,
}


def weights(model):
    fit(model, small_data())
    return torch.cat([parameter.detach().flatten() for parameter in model.agent.parameters()])


@pytest.mark.parametrize("slot", PARTS)
def test_assigning_equals_passing_to_the_constructor(slot):
    assigned = small_ppo()
    setattr(assigned, slot, PARTS[slot]())
    found = weights(assigned)
    assert torch.equal(found, weights(small_ppo(**{slot: PARTS[slot]()})))
    assert not torch.equal(found, weights(small_ppo()))


def test_emptying_the_value_slot_builds_no_critic():
    model = small_ppo()
    model.value_loss = None
    with pytest.raises(SettingError, match="GAE needs a critic"):
        fit(model, small_data())
    model = small_ppo()
    model.value_loss, model.estimator = None, MonteCarlo(baseline=False)
    assert "value_loss/loss" not in fit(model, small_data(rollout_steps=64))[-1]
    assert not list(model.agent.critic_parameters())


@pytest.mark.parametrize(
    ("slot", "value", "message"),
    [
        ("estimator", GAE, r"give GAE\(\)"),
        ("entropy", 0.01, "was given a float"),
        ("policy_loss", GAE(), "takes a ppo_lightning.Objective"),
        ("schedules", [Linear()], "a dict by name"),
    ],
)
def test_a_slot_refuses_what_it_cannot_use(slot, value, message):
    with pytest.raises(SettingError, match=message):
        setattr(PPO(), slot, value)


def test_a_second_fit_trains_on_or_says_that_it_will_not():
    model = small_ppo()
    fit(model, small_data())
    with pytest.warns(PPOWarning, match="has taken 64 steps, and total_steps=64"):
        assert fit(model, small_data()) == []
    model.entropy = EntropyBonus(1.0)
    (row,) = fit(model, small_data(rollouts=3))
    assert row["env_steps"] == 96 and row["entropy/loss"] < -0.5


def test_a_built_agent_keeps_its_weights_in_another_module():
    first = small_ppo(agent=ActorCritic(value_head=None))  # whose last layer only training moves
    trained = weights(first)
    assert torch.equal(weights(small_ppo(agent=first.agent, learning_rate=0)), trained)


def test_overrides_of_the_steps_around_the_update_run():
    calls = []

    class Older(PPO):
        def prepare(self, rollout):
            calls.append("prepare")
            return super().prepare(rollout)

        def conclude(self, batch, update_metrics, adapt):
            calls.append("conclude")
            super().conclude(batch, update_metrics | {"own": 1.0}, adapt)

    assert [row["own"] for row in fit(Older(update_epochs=1), small_data())] == [1, 1]
    assert calls == ["prepare", "conclude"] * 2
