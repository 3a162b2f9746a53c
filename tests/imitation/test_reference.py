from functools import partial

import pytest
import torch
from helpers import batches, fit, small_data, small_ppo
from torch.testing import assert_close
from toy_envs import Recall, write_recall_episodes
from toy_games import TEAMS, Parts, Relay

from ppo_lightning import (
    ActorCritic,
    Cloning,
    PettingZooRollouts,
    ReferenceKL,
    ReferenceKLLoss,
    ReferencePolicy,
    warm_start,
)
from ppo_lightning.batch import valid_rows

GAME = partial(PettingZooRollouts, num_envs=1, rollout_steps=4, total_steps=20)


@pytest.mark.parametrize("memory", [None, "gru"])
@pytest.mark.parametrize(
    "data",
    [partial(small_data, Recall), partial(GAME, partial(Relay, "aabaab")), partial(GAME, Parts)],
    ids=["masks", "turns", "teams"],
)
def test_a_policy_that_stands_still_is_its_own_reference(data, memory):
    agent = ActorCritic(memory=memory, sequence_length=2, freeze_normalizer=True)
    model = small_ppo(agent=agent, transforms=[ReferencePolicy()], learning_rate=0)
    for batch in batches(model, data(**{"teams": TEAMS} if data.args == (Parts,) else {})):
        assert_close(*(valid_rows(batch[f"{k}_log_prob"], batch) for k in ("reference", "old")))


def test_the_reference_is_the_warm_start_and_either_penalty_holds_the_policy_near_it():
    def strayed(beta=0.0, coefficient=0.0):
        model = small_ppo(
            transforms=[ReferencePolicy(), ReferenceKL(coefficient)],
            extra_objectives={"near": ReferenceKLLoss(beta)},
            learning_rate=3e-3,
        )
        data = small_data(rollouts=8, num_envs=4)
        warm_start(model, data, "start.ckpt")
        rows = fit(model, data)
        assert rows[0]["reference_kl/per_token"] == pytest.approx(0, abs=1e-6)
        return torch.tensor([row["near/kl"] for row in rows[4:]]).mean()

    start = small_ppo(learning_rate=0.01)
    fit(start, small_data(rollouts=1))
    start.trainer.save_checkpoint("start.ckpt")
    assert max(strayed(beta=30), strayed(coefficient=30)) < strayed() / 2


def test_two_clonings_each_have_their_own_recordings_and_weight():
    write_recall_episodes("first.npz")
    write_recall_episodes("second.npz", seed=1)
    model = small_ppo(transforms=[Cloning("first.npz", 1), Cloning("second.npz", 3)])
    (row,) = fit(model, small_data(Recall, 1))
    assert row["cloning/loss"] == pytest.approx(-row["cloning/log_prob"])
    assert row["cloning_1/loss"] == pytest.approx(-3 * row["cloning_1/log_prob"])
    assert len(set(model.source_digests(model.data).values())) == 2


def test_the_reference_is_the_pretrained_policy_wherever_it_is_listed():
    write_recall_episodes("recall.npz")
    model = small_ppo(transforms=[ReferencePolicy(), Cloning("recall.npz", pretrain_steps=5)])
    (batch,) = batches(model, small_data(Recall, 1))
    assert_close(batch["reference_log_prob"], batch["old_log_prob"])
