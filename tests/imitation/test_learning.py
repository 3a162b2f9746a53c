import logging
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from helpers import batches, fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Beta
from torch.testing import assert_close
from toy_envs import AnySpaces, Recall, write_recall_episodes

from ppo_lightning import (
    PPO,
    TRPO,
    ActorCritic,
    Cloning,
    Distillation,
    Linear,
    PPOError,
    Spaces,
    load_policy,
)
from ppo_lightning.objectives import Objective

SIGNS = partial(AnySpaces, Discrete(2), Box(10, 20, (1,)))


class Nothing(Objective):
    def forward(self, batch):
        return {"loss": 0 * batch["log_prob"]}


def saved(model):
    model.trainer.save_checkpoint("saved.ckpt")
    return load_policy("saved.ckpt")


@pytest.mark.parametrize("head", ["gaussian", "squashed", "beta"])
@given(st.floats(-2.9, 6.9))
def test_a_recorded_action_becomes_the_sample_that_would_send_it(head, action):
    spaces = Spaces.from_gymnasium(Discrete(2), Box(-3, 7, (1,)))
    made = ActorCritic(continuous_head=head).make_head(spaces.action[0])
    sent = made.to_environment(made.from_environment(torch.tensor([action])))
    assert sent.item() == pytest.approx(action, abs=1e-4)


def test_pretraining_copies_the_actions_and_keeps_the_noise_for_exploring():
    np.savez("signs.npz", observations=[0, 1], actions=[12, 19])
    model = small_ppo(transforms=[Cloning("signs.npz", 0, pretrain_steps=150)], learning_rate=0)
    fit(model, small_data(SIGNS, rollouts=1))
    assert [saved(model).predict(seen)[0] for seen in (0, 1)] == pytest.approx([12, 19], abs=0.2)
    assert model.agent.heads.heads[0].log_std == 0


@pytest.mark.parametrize("algorithm", [PPO, TRPO])
def test_cloning_beside_the_policy_loss_pulls_toward_the_recordings_and_fades(algorithm):
    np.savez("signs.npz", observations=[0, 1], actions=[12, 19])
    model = algorithm(transforms=[Cloning("signs.npz", 8)], schedules={"cloning/weight": Linear()})
    rows = fit(model, small_data(SIGNS, rollouts=8))
    assert [row["cloning/weight"] for row in rows] == [8, 7, 6, 5, 4, 3, 2, 1]
    low, high = (saved(model).predict(seen)[0] for seen in (0, 1))
    assert low < 14 < 17 < high


def test_a_memory_is_cloned_from_whole_episodes_and_a_changed_file_is_reported(caplog):
    def run(rollouts, **settings):
        agent = ActorCritic(memory="gru", critic_only=["secret"], sequence_length=8)
        cloning = Cloning("recall.npz", 0, pretrain_steps=40, pretrain_rate=0.01)
        model = small_ppo(agent=agent, transforms=[cloning], learning_rate=0)
        fit(model, small_data(Recall, rollouts), **settings)
        return model

    write_recall_episodes("recall.npz")
    model = run(1)
    assert np.mean(small_data(Recall).evaluate(saved(model).agent, 20, 0)) > 1.7
    write_recall_episodes("recall.npz", seed=1)
    with caplog.at_level(logging.INFO):
        resumed = run(2, ckpt_path="saved.ckpt")
    assert "not exactly: there is a change in the demonstrations" in caplog.text
    # It is not cloned again.
    assert_close(*(list(each.agent.actor_parameters()) for each in (resumed, model)))


def test_a_student_learns_from_a_teacher_that_sees_what_it_must_remember():
    write_recall_episodes("recall.npz")
    teacher = small_ppo(transforms=[Cloning("recall.npz", 0, 60)], learning_rate=0)
    fit(teacher, small_data(Recall, rollouts=1))
    saved(teacher)
    student = small_ppo(
        agent=ActorCritic(memory="gru", critic_only=["secret"], sequence_length=8),
        transforms=[Distillation("saved.ckpt")],
        policy_loss=Nothing(),
        learning_rate=0.01,
        update_epochs=8,
        minibatch_size=128,
    )
    rows = fit(student, small_data(Recall, rollouts=5, rollout_steps=64))
    assert rows[-1]["distillation/kl"] < rows[0]["distillation/kl"] / 5
    assert np.mean(small_data(Recall).evaluate(student.agent, 20, 0)) > 1.6
    assert not any("teacher" in key for key in student.state_dict())

    with pytest.raises(PPOError, match=r"reads \(secret.*use critic_only"):
        fit(small_ppo(transforms=[Distillation("saved.ckpt")]), small_data(Recall, drop=["secret"]))


def test_unlike_heads_learn_from_the_teachers_draws_as_the_environment_takes_them():
    teacher = small_ppo(agent=ActorCritic(hidden_sizes=[], initial_log_std=-2), learning_rate=0)
    fit(teacher, small_data(SIGNS, rollouts=1))
    teacher.agent.actor_output.weight.data.zero_()
    teacher.agent.actor_output.bias.data.fill_(0.2)
    saved(teacher)
    agent = ActorCritic(continuous_head="beta", freeze_normalizer=True)
    model = small_ppo(agent=agent, transforms=[Distillation("saved.ckpt", 3)], learning_rate=0)
    (batch,) = batches(model, small_data(SIGNS, rollouts=1, rollout_steps=128))
    # The teacher sends N(16, 5 / e**2), and a Beta's sample is the share of the way from 10 to 20.
    drawn = batch["distillation_targets"]
    assert (drawn.mean(), drawn.std()) == pytest.approx((0.6, 0.5 / np.e**2), abs=0.012)
    expected = Beta(*batch["old_distribution"].chunk(2, -1)).log_prob(drawn).mean().item()
    assert model.metrics["distillation/loss"] == pytest.approx(-3 * expected, rel=1e-4)

    other = partial(AnySpaces, Discrete(2), Discrete(2))
    with pytest.raises(PPOError, match="name a run with the same actions"):
        fit(small_ppo(transforms=[Distillation("saved.ckpt")]), small_data(other))
