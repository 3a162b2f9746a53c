from functools import partial

import pytest
import torch
from helpers import batches, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from toy_envs import Counter

from ppo_lightning import GAE, ActorCritic, NormalizedValue, Objective, ValueLoss
from ppo_lightning.tracing import Program


@given(st.floats(-1e4, 1e4), st.floats(1e-2, 1e4), st.floats(0.01, 1))
@torch.no_grad()
def test_new_statistics_leave_every_value_as_it_was(mean, std, rate):
    head, features = NormalizedValue(rate), torch.randn(5, 3)
    head.build(3)
    head.before_update(torch.tensor([1.0, 5]))
    head.layer.reset_parameters()
    before = head(features)
    head.before_update(mean + std * torch.randn(9))
    assert_close(head(features), before, rtol=0, atol=1e-5 * (1 + abs(mean) + std))


@torch.no_grad()
def test_the_statistics_are_those_of_a_mixture_and_the_error_is_in_their_units():
    head = NormalizedValue(rate=0.5)
    head.build(1)
    for targets in ([0.0, 2], [4.0, 6]):
        head.before_update(torch.tensor(targets))
    assert (head.mean, head.std) == (3, pytest.approx(5**0.5))
    assert head.error(torch.ones(1), torch.tensor(10.0)) == pytest.approx(100 / 5)


@pytest.mark.parametrize(
    ("targets", "value"), [([6.0, 10], 7.5), ([-10.0, -6], -7.5), ([-1.6, 2.4], 0)]
)
@torch.no_grad()
def test_descent_is_left_an_error_in_the_mean_of_a_quarter_deviation_at_most(targets, value):
    head = NormalizedValue()
    head.build(1)
    head.follow(TensorDict({"value_target": targets, "old_value": [0.0, 0]}, [2]), may_jump=True)
    assert head(torch.ones(1)) == pytest.approx(value, abs=1e-6)  # the deviation is 2


@pytest.mark.parametrize("mode", ["traced", "compiled"])
@pytest.mark.usefixtures("traced_only")
@torch.no_grad()
def test_one_graph_follows_a_start_a_jump_and_a_critic_that_has_become_constant(mode):
    head, program = NormalizedValue(rate=1), Program(NormalizedValue.follow, mode, "test")
    head.build(1)

    def value_after(targets, old_value):
        batch = TensorDict({"value_target": targets, "old_value": [old_value] * 2}, [2])
        program(head, batch, True)
        return float(head(torch.zeros(1)))

    assert value_after([6.0, 10], 0.0) == pytest.approx(7.5)
    assert value_after([7.0, 11], 7.5) == pytest.approx(9)  # all of the gap, with no weight
    head.layer.weight.fill_(1)
    assert value_after([7.2, 11.2], 9.0) == pytest.approx(9)  # within reach of descent
    assert value_after([0.0, 4], 9.0) == pytest.approx(2.5)
    assert program.obstacle is None


class OwnLoss(Objective):
    def forward(self, batch):
        return {"loss": batch["value_error"]}


@pytest.mark.parametrize(
    ("loss", "jumps"), [(ValueLoss(), True), (ValueLoss(clip=0.2), False), (OwnLoss(), False)]
)
def test_values_start_an_update_at_their_old_ones_if_the_loss_may_clip_around_those(loss, jumps):
    model = small_ppo(value_loss=loss, learning_rate=0)
    (batch,) = batches(model, small_data(rollouts=1))
    targets, head = batch["value_target"], model.agent.critic_output
    expected = targets.mean() - targets.std(correction=0) / 4 if jumps else torch.zeros(())
    assert_close(head(torch.zeros(64)), expected, rtol=0, atol=1e-4)


class Rich(Counter):
    def __init__(self, pay):
        super().__init__(lengths=(4,))
        self.pay = pay

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, self.pay, *rest


@pytest.mark.parametrize("pay", [1e-6, 1e6])
def test_returns_of_any_size_are_learned(pay):
    agent = ActorCritic(value_head=NormalizedValue())
    model = small_ppo(agent=agent, estimator=GAE(1, 1), update_epochs=20, learning_rate=0.01)
    values = batches(model, small_data(partial(Rich, pay), rollouts=5))[-1]["old_value"][0, :4]
    assert (values / pay).tolist() == pytest.approx([4, 3, 2, 1], abs=0.2)


def test_clipping_stops_a_heads_gradient_where_it_stops_the_squares():
    error = torch.tensor([5.0, 7], requires_grad=True)
    steps = {"value": [0.1, 0.5], "old_value": [0.0, 0], "value_target": [1.0, 1]}
    loss = ValueLoss(2, clip=0.2)(TensorDict(steps | {"value_error": error}, [2]))["loss"]
    loss.sum().backward()
    assert loss.tolist() == [10, 14] and error.grad.tolist() == [2, 0]
