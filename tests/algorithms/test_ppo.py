import warnings

import pytest
import torch
from helpers import fit, small_data, small_ppo
from lightning.pytorch import Trainer
from torch.testing import assert_close
from toy_envs import Counter
from user_parts import Returns

from ppo_lightning import (
    GAE,
    PPO,
    ActorCritic,
    AdaptiveKLLoss,
    Cosine,
    Exponential,
    GymRollouts,
    KLTarget,
    Linear,
    MonteCarlo,
    Transform,
    UnclippedLoss,
)
from ppo_lightning.batch import minibatches
from ppo_lightning.errors import ContractError, DivergedError, PPOWarning, SettingError
from ppo_lightning.testing import example_batch


def spy(seen):
    """An objective that keeps each minibatch."""
    return {"spy": Returns(lambda batch: seen.append(batch.detach()) or {"loss": torch.zeros(())})}


def test_a_plain_trainer_stops_at_the_first_rollout_that_reaches_total_steps():
    model, trainer = PPO(update_epochs=1), Trainer(accelerator="cpu")
    with warnings.catch_warnings(record=True) as caught:
        trainer.fit(model, GymRollouts("CartPole-v1", total_steps=1500))
    assert (model.env_steps, trainer.global_step, trainer.max_epochs) == (2048, 8, -1)
    assert not [
        w for w in caught if "max_epochs" in str(w.message) or "eval mode" in str(w.message)
    ]


def test_default_parts_are_not_shared():
    assert not set(PPO().modules()) & set(PPO().modules())


def test_each_sample_comes_once_an_epoch_in_a_new_order():
    samples, generator = example_batch(1, 5).reshape(-1), torch.Generator()
    first, second = (minibatches(samples, 4, generator) for _ in range(2))
    assert [len(part) for part in first] == [4, 1]
    assert sorted(torch.cat(first).tolist()) == [0, 1, 2, 3, 4]
    assert torch.cat(first).tolist() != torch.cat(second).tolist()


@pytest.mark.parametrize(
    ("steps", "minibatch", "optimiser_steps"), [(5, 4, 8), (5, 99, 4), (1, 1, 4)]
)
def test_odd_sizes_and_equal_advantages_keep_weights_finite(steps, minibatch, optimiser_steps):
    model = small_ppo(minibatch_size=minibatch)
    fit(model, small_data(Counter, num_envs=1, rollout_steps=steps, env_kwargs={"lengths": [1]}))
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert model.global_step == optimiser_steps


def test_beta_changes_once_per_update():
    model = small_ppo(policy_loss=AdaptiveKLLoss(target_kl=1e-12), minibatch_size=4)
    assert [row["policy_loss/beta"] for row in fit(model, small_data(rollouts=3))] == [1, 2, 4]


def test_schedules_follow_env_steps():
    schedules = {"learning_rate": Linear(until=0.5), "policy_loss/epsilon": Cosine(end=0.1)}
    model = small_ppo(learning_rate=0.01, schedules=schedules)
    history = fit(model, small_data(rollouts=4))
    assert [row["update/learning_rate"] for row in history] == [0.01, 0.005, 0, 0]
    assert [row["policy_loss/epsilon"] for row in history] == pytest.approx(
        [0.2, 0.18536, 0.15, 0.11464], abs=1e-5
    )
    assert abs(history[-1]["policy/kl"]) < 1e-7 < history[0]["policy/kl"]
    with pytest.raises(SettingError, match="policy_loss/epsilon"):
        PPO(schedules={"epsilon": Linear()})


def test_an_exponential_schedule_moves_by_equal_factors_between_positive_values():
    assert [Exponential(1).value(16, quarter / 4) for quarter in range(5)] == [16, 8, 4, 2, 1]
    with pytest.raises(SettingError, match="use Linear"):
        Exponential(1).value(0, 0.5)


def test_a_kl_target_moves_the_rate_by_the_fourth_root_of_the_miss_within_bounds():
    schedule, rates = KLTarget(target=0.03, end=0.01, most=1.5), []
    for kl in (0.32, 0.02, 1e9, *[0] * 9):
        rates.append(schedule.value(8, progress=0.5))
        schedule.adapt({"policy/kl": kl})
    assert rates[:6] == pytest.approx([8, 4, 4, 2, 2 * 2**0.5, 4]) and rates[-1] == 12


@pytest.mark.parametrize("rate", [1e-4, 1e-1])
def test_a_kl_target_is_met_from_a_rate_that_is_too_low_or_too_high(rate):
    schedules = {"learning_rate": KLTarget(target=0.002, end=0.002, most=100)}
    # On fewer steps, one update's KL is mostly chance.
    agent = ActorCritic(value_head=None)
    model = small_ppo(agent=agent, learning_rate=rate, schedules=schedules, minibatch_size=128)
    history = fit(model, small_data(rollouts=30, num_envs=8, rollout_steps=32))
    first, *_, late = torch.tensor([row["policy/kl"] for row in history]).split([1, 14, 15])
    assert 0.001 < late.median() < 0.004 and not 0.001 < first < 0.004


def test_a_high_kl_ends_the_update_early():
    history = fit(small_ppo(update_epochs=5, max_kl=1e-9), small_data())
    assert [row["update/epochs"] for row in history] == [1, 1]


@pytest.mark.parametrize("recompute", [False, True])
def test_recomputing_replaces_only_advantages_and_targets(recompute):
    seen = []
    fit(
        small_ppo(minibatch_size=32, recompute_advantages=recompute, extra_objectives=spy(seen)),
        small_data(rollouts=1),
    )
    for key in ("old_value", "old_log_prob", "advantage", "value_target"):
        same = torch.equal(*(batch[key].sort().values for batch in seen))
        assert same == (key.startswith("old") or not recompute)
    assert_close(
        torch.std_mean(seen[1]["advantage"], correction=0), (torch.tensor(1.0), torch.tensor(0.0))
    )


def test_without_a_value_loss_there_is_no_critic():
    model = small_ppo(
        value_loss=None, estimator=MonteCarlo(baseline=False), policy_loss=UnclippedLoss()
    )
    assert "value/explained_variance" not in fit(model, small_data(Counter))[-1]
    assert not [name for name in model.state_dict() if "critic" in name]
    with pytest.raises(SettingError, match="GAE needs a critic"):
        PPO(value_loss=None)


def test_a_rollout_with_no_valid_step_is_skipped_with_a_warning():
    model = small_ppo(estimator=MonteCarlo(baseline=False))
    with pytest.warns(PPOWarning, match="no valid step"):
        history = fit(model, small_data("Pendulum-v1"))
    assert (model.global_step, history[-1]["env_steps"]) == (0, 64)


def test_a_transform_gets_gamma_reports_and_adapts():
    class RewardBonus(Transform):
        calls = 0

        def forward(self, batch, gamma):
            return batch.set("reward", batch["reward"] + gamma)

        def metrics(self):
            return {"calls": self.calls}

        def adapt(self, metrics):
            self.calls = metrics["reward_bonus/calls"] + 1

    seen = []
    model = small_ppo(transforms=[RewardBonus()], estimator=GAE(0.5), extra_objectives=spy(seen))
    assert [row["reward_bonus/calls"] for row in fit(model, small_data())] == [0, 1]
    assert seen[0]["reward"].unique().tolist() == [1.5]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda b: {"cost": b["kl"]}, "dict with 'loss'"),
        (lambda b: b["kl"], "dict with 'loss'"),
        (lambda b: {"loss": b["kl"][:, None]}, r"shape \[16, 1\]"),
        (lambda b: {"loss": b["kl"], "note": 1.0}, "'note' as float"),
    ],
)
def test_an_objective_that_breaks_the_contract_is_told_so(function, message):
    with pytest.raises(ContractError, match=message):
        fit(small_ppo(policy_loss=Returns(function)), small_data())


def test_an_estimator_that_breaks_the_contract_is_told_so():
    class Trailing(GAE):
        def forward(self, batch):
            return super().forward(batch).set("advantage", batch["advantage"][..., None])

    with pytest.raises(ContractError, match=r"Trailing\.forward wrote 'advantage' with shape"):
        fit(small_ppo(estimator=Trailing()), small_data())


def test_a_nan_loss_stops_training():
    with pytest.raises(DivergedError, match="became nan at 32 steps"):
        fit(small_ppo(policy_loss=Returns(lambda b: {"loss": b["log_prob"].log()})), small_data())


def test_critic_warm_up_leaves_the_actor_as_it_is():
    model = small_ppo(critic_warmup_steps=64, policy_loss=AdaptiveKLLoss())
    history = fit(model, small_data(Counter, rollouts=3))
    assert [row["policy/kl"] > 1e-7 for row in history] == [False, False, True]
    assert history[1]["value_loss/loss"] != history[0]["value_loss/loss"]
    assert history[2]["policy_loss/beta"] == 1


def test_an_unsupported_precision_is_refused():
    with pytest.raises(SettingError, match="bf16-true is not supported"):
        fit(small_ppo(), small_data(), precision="bf16-true")


def test_a_learning_rate_given_to_the_optimiser_is_refused():
    with pytest.raises(SettingError, match="set learning_rate instead"):
        fit(small_ppo(optimizer=lambda groups: torch.optim.Adam(groups, lr=0.5)), small_data())
