"""Each team learns as if it were alone, whatever the others are paid."""

from functools import partial

import numpy as np
import pytest
import torch
from helpers import batches, fit, small_ppo
from lightning.pytorch.callbacks import LambdaCallback
from torch.testing import assert_close
from toy_games import Payout

from ppo_lightning import RND, PettingZooRollouts, ScaleRewards
from ppo_lightning.testing import check_transform

TEAMS = {"poor": "p0", "rich": "p1"}


def data(scale, **settings):
    game = partial(Payout, [[1, 0], [0, 0], [3, scale], [0, scale]])
    settings = {"num_envs": 1, "rollout_steps": 8, "total_steps": 32} | settings
    return PettingZooRollouts(game, teams=TEAMS, **settings)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_teams_training_does_not_depend_on_what_another_is_paid(scaled):
    def train(scale):
        model = small_ppo(transforms=[ScaleRewards()] if scaled else [])
        return batches(model, data(scale))[0], model

    (batch, model), (_, other) = train(1000), train(1)
    assert_close(batch["advantage"].std(1, False), torch.ones(2))
    poor = model.agent.members[0]
    assert_close(poor.state_dict(), other.agent.members[0].state_dict(), atol=1e-4, rtol=1e-3)
    deviation = np.std([1, 0, 3, 0])
    assert float(poor.critic_output.std) == pytest.approx(1 if scaled else deviation)
    if scaled:
        found = [model.metrics[f"scale_rewards/{team}/return_std"] for team in TEAMS]
        assert found == pytest.approx([deviation, 500])


def test_explained_variance_is_of_each_teams_own_targets():
    # Nothing observed tells a return, though which team it is tells much of it.
    assert fit(small_ppo(), data(1000))[-1]["value/explained_variance"] == pytest.approx(
        0, abs=1e-4
    )


def test_teams_start_from_the_one_deviation_that_an_earlier_release_kept():
    joint, scale = ScaleRewards(), ScaleRewards()
    check_transform(joint)
    joint.returns.update(torch.tensor([1.0, 5]))
    scale.build(data(1).spaces)
    scale.load_state_dict(joint.state_dict())
    assert scale.metrics() == {"return_std": 2, "poor/return_std": 2, "rich/return_std": 2}


def test_novelty_is_standardised_within_each_team():
    game = "mpe2.simple_tag_v4"
    rollouts = PettingZooRollouts(
        game, teams={"x": "adv*", "y": "agent*"}, num_envs=1, rollout_steps=6, total_steps=1
    )
    model = small_ppo(transforms=[RND(features=4)])
    novelty = batches(model, rollouts)[0]["novelty", "reward"]
    assert [float(own.mean()) for own in novelty.split(3)] == pytest.approx([0, 0], abs=1e-4)
    assert [int(moments.samples) for moments in model.transforms[0].moments] == [18, 6]


def test_diagnostics_are_of_all_processes_steps():
    def game(index):  # targets of 0 and 2 in one process, and of 10 and 12 in the other
        return Payout([[10 * index], [10 * index + 2]])

    def save(trainer, model, outputs, batch, number):
        batch["old_value"] = batch["value_target"] * 0 + 10 * trainer.global_rank
        torch.save(model.diagnose(batch), "figures.pt" if trainer.is_global_zero else "other.pt")

    rollouts = PettingZooRollouts(game, num_envs=1, rollout_steps=4, total_steps=1)
    saving = LambdaCallback(on_train_batch_end=save)
    fit(small_ppo(), rollouts, [saving], devices=2, strategy="ddp_fork")
    assert torch.load("figures.pt") == torch.load("other.pt")
    assert torch.load("figures.pt")["value/explained_variance"] == pytest.approx(1 - 1 / 26)
