import warnings

import pytest
import torch
from helpers import collect, small_data
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torch.testing import assert_close
from torchrl.modules import ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss, KLPENPPOLoss

from ppo_lightning import (
    GAE,
    ActorCritic,
    AdaptiveKLLoss,
    ClipLoss,
    EntropyBonus,
    FixedKLLoss,
    UnclippedLoss,
    ValueLoss,
)
from ppo_lightning.errors import PPOWarning
from ppo_lightning.updates import Losses

STEPS = {
    "log_ratio": torch.tensor([1.5, 1.5, 0.5, 0.5]).log(),
    "advantage": torch.tensor([2.0, -2, 2, -2]),
    "kl": torch.tensor([0.1, 0.2, 0.3, 0.4]),
    "entropy": torch.tensor([1.0, 2, 3, 4]),
    "old_value": torch.zeros(4),
    "value": torch.tensor([1.0, 1, -1, 0]),
    "value_target": torch.tensor([2.0, 0, 1, 1]),
}


@pytest.mark.parametrize(
    ("objective", "expected"),
    [
        (UnclippedLoss(), [-3, 3, -1, 1]),
        (ClipLoss(0.2), [-2.4, 3, -1, 1.6]),
        (FixedKLLoss(10), [-2, 5, 2, 5]),
        (AdaptiveKLLoss(0.01, 10), [-2, 5, 2, 5]),
        (ValueLoss(0.5), [0.5, 0.5, 2, 0.5]),
        (ValueLoss(1, clip=0.5), [2.25, 1, 4, 1]),
        (EntropyBonus(0.1), [-0.1, -0.2, -0.3, -0.4]),
    ],
)
def test_losses_by_hand(objective, expected):
    assert objective(TensorDict(STEPS, [4]))["loss"].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("kl", "beta"), [(0.0066, 0.5), (0.0067, 1), (0.0149, 1), (0.0151, 2)])
def test_beta_follows_the_papers_rule(kl, beta):
    objective = AdaptiveKLLoss(target_kl=0.01)
    objective.adapt({"policy/kl": kl})
    assert objective.beta == beta


def test_beta_stops_at_its_bound_with_one_warning():
    objective = AdaptiveKLLoss()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(300):
            objective.adapt({"policy/kl": 1.0})
    assert objective.beta == 1e6
    assert [warning.category for warning in caught] == [PPOWarning]


def moved_agent_and_batch():
    agent = ActorCritic(value_head=None, normalize_observations=False)
    rollout = collect(small_data(), agent)
    with torch.no_grad():
        batch = GAE()(agent.annotate(rollout)).reshape(-1)
        for parameter in agent.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    return agent, batch


@pytest.mark.parametrize("penalty", [False, True])
def test_losses_and_gradients_equal_torchrls(penalty):
    agent, batch = moved_agent_and_batch()
    policy = TensorDictModule(
        torch.nn.Sequential(agent.actor_tower.body, agent.actor_output), ["observation"], ["logits"]
    )
    actor = ProbabilisticActor(
        policy, ["logits"], distribution_class=torch.distributions.Categorical, return_log_prob=True
    )
    critic = ValueOperator(torch.nn.Sequential(agent.critic_tower.body, agent.critic_output))
    shared = {
        "entropy_coeff": 0.1,
        "critic_coeff": 0.5,
        "loss_critic_type": "l2",
        "functional": False,
    }
    if penalty:
        ours, oracle = (
            FixedKLLoss(3),
            KLPENPPOLoss(actor, critic, beta=3, increment=1, decrement=1, **shared),
        )
    else:
        ours, oracle = ClipLoss(0.2), ClipPPOLoss(actor, critic, clip_epsilon=0.2, **shared)
    given = batch.select("observation", "action").update(
        {key: batch[key][:, None] for key in ("advantage", "value_target")}
    )
    terms = oracle(
        given.update(
            {"action_log_prob": batch["old_log_prob"], "logits": batch["old_distribution"]}
        )
    )
    expected = terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]

    loss, metrics = Losses(agent, {"p": ours, "v": ValueLoss(0.5), "e": EntropyBonus(0.1)})(batch)
    assert penalty or 0 < metrics["p/clip_fraction"] < 1
    assert_close(loss, expected)
    parameters = list(agent.parameters())
    assert_close(torch.autograd.grad(loss, parameters), torch.autograd.grad(expected, parameters))


def test_an_invalid_step_with_a_huge_log_ratio_adds_no_gradient():
    agent, batch = moved_agent_and_batch()
    batch["valid"] = torch.arange(len(batch)) > 0
    batch["old_log_prob"][0] = -100
    losses, parameters = (
        Losses(agent, {"p": UnclippedLoss(), "v": ValueLoss()}),
        list(agent.parameters()),
    )
    assert_close(*(torch.autograd.grad(losses(b)[0], parameters) for b in (batch, batch[1:])))
