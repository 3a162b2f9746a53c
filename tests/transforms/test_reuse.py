import pytest
import torch
from helpers import batches, fit, small_data, small_ppo
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import LambdaCallback
from tensordict import TensorDict
from tolls import Tolls
from torch.testing import assert_close

from ppo_lightning import GAE, RND, ActorCritic, Constraint, ReuseRollouts, ScaleRewards, testing
from ppo_lightning.callbacks.stock import steps_per_update
from ppo_lightning.errors import SettingError


class Watching(GAE):
    """Keeps each batch, and what the agent then makes of it."""

    def before_update(self, batch):
        agent = self.model[0].agent
        self.seen.append((batch.clone(), agent(batch.reshape(-1)).reshape(batch.shape)))


def watched(rollouts=3, data=None, **settings):
    model = small_ppo(estimator=Watching(), transforms=[ReuseRollouts(2)], **settings)
    model.estimator.model, model.estimator.seen = [model], []
    played = batches(model, data or small_data("Pendulum-v1", rollouts))
    return model, played, model.estimator.seen


@given(st.integers(1, 5), st.integers(1, 8))
def test_the_newest_comes_first_and_the_oldest_fills_the_batch(kept, count):
    reuse = ReuseRollouts(kept)
    for number in range(count):
        steps = {"reward": torch.full([2, 3], float(number)), "done": torch.zeros(2, 3).bool()}
        joined = reuse(TensorDict(steps, [2, 3]), 0.99)
        expected = [max(0, number - age) for age in range(kept) for _ in range(2)]
        assert joined["reward"][:, 0].tolist() == expected
        joined["reward"] += 100  # as a later transform may
        steps["reward"] += 100


def test_it_passes_the_check_for_transforms():
    testing.check_transform(ReuseRollouts())


def test_an_earlier_rollout_is_valued_again_and_weighed_by_the_ratio_to_the_policy_that_acted():
    # The default head corrects its mean before the watcher looks.
    model, _, seen = watched(agent=ActorCritic(value_head=None), learning_rate=0.02)
    (before, _), (batch, now) = seen[-2:]
    assert batch["reused"].all(1).tolist() == [False, False, True, True]
    assert_close(batch["observation"][2:], before["observation"][:2])
    assert_close(batch["old_value"], now["value"], rtol=1e-4, atol=1e-3)
    assert not torch.allclose(batch["old_value"][2:], before["old_value"][:2], atol=0.01)

    ratio = (now["log_prob"][2:] - before["old_log_prob"][:2]).exp()
    assert ratio.min() < 0.9 and ratio.max() > 1.1
    expected = torch.cat([torch.ones(2, 16), ratio.clamp(max=2)])
    assert_close(batch["importance_weight"], expected, rtol=1e-4, atol=1e-5)
    assert model.metrics["policy/first_ratio_error"] < 1e-5


def test_steps_are_counted_once_and_callbacks_get_the_rollouts_own_rows():
    model, played, seen = watched()
    assert model.env_steps == model.agent.normalizers[0].moments.samples == 96
    assert model.trainer.global_step == 3 * steps_per_update(model) == 3 * 2 * 4
    assert_close(played[-1]["advantage"], seen[-1][0]["advantage"][:2])


def test_a_constraint_counts_each_episode_once_and_its_values_are_fresh():
    data = small_data(Tolls, 2, signals=["cost"])
    model, played, seen = watched(data=data, streams={"cost": Constraint(1)}, learning_rate=0.02)
    assert model.streams["cost"]._ended == played[-1]["done"].sum() > 0
    earlier, later = seen[0][0]["cost", "old_value"][:2], seen[1][0]["cost", "old_value"][2:]
    assert not earlier.any() and later.any()  # the head starts at zero


def test_transforms_that_follow_it_get_every_row():
    model = small_ppo(transforms=[ReuseRollouts(3), ScaleRewards(), RND(features=4)])
    rows = fit(model, small_data(rollouts=4))
    assert model.transforms[1].returns.samples == 3 * model.env_steps
    assert max(row["policy/first_ratio_error"] for row in rows) < 1e-5


def test_a_stream_cannot_have_rows_of_its_own():
    model = small_ppo(streams={"cost": Constraint(1, transforms=[ReuseRollouts()])})
    with pytest.raises(SettingError, match="model's transforms"):
        fit(model, small_data(Tolls, signals=["cost"]))


@pytest.mark.parametrize("sizes", [{"rollout_steps": 8}, {"num_envs": 3}])
def test_a_resume_with_other_sizes_starts_again_from_its_first_rollout(sizes):
    saving = LambdaCallback(on_train_end=lambda trainer, _: trainer.save_checkpoint("a.ckpt"))
    fit(small_ppo(transforms=[ReuseRollouts()]), small_data(), [saving])
    model = small_ppo(transforms=[ReuseRollouts()])
    rows = fit(model, small_data(rollouts=6, **sizes), ckpt_path="a.ckpt")
    assert rows[0]["importance/weight"] == pytest.approx(1, abs=1e-5)
    assert rows[-1]["importance/weight"] != pytest.approx(1, abs=1e-5)
