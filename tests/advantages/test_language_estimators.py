from statistics import fmean, stdev

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close

from ppo_lightning import GAE, GroupBaseline, LengthAdaptiveGAE
from ppo_lightning.errors import SettingError
from ppo_lightning.testing import check_estimator, example_batch


def responses(scores, groups):
    """Two tokens each, and then filler whose reward must not count."""
    reward = torch.tensor([[0.0, score, 99] for score in scores])
    done = torch.tensor([False, True, True]).expand_as(reward)
    group = torch.tensor(groups)[:, None].expand_as(reward)
    columns = {"reward": reward, "done": done, "terminated": done, "group": group}
    return TensorDict(columns, reward.shape)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [-1 / 1.0001, 0, 0, 1 / 1.0001, 0]),
        ({"standardize": False}, [-1, 0, 0, 1, 0]),
        ({"standardize": False, "leave_one_out": True}, [-1.5, 0, 0, 1.5, 0]),
    ],
)
def test_each_token_gets_its_responses_lead_within_the_group(settings, expected):
    batch = GroupBaseline(**settings)(responses([1, 50, 2, 3, 7], [9, 4, 9, 9, 0]))
    assert_close(batch["advantage"][:, :2], torch.tensor(expected).float()[:, None].expand(5, 2))
    assert batch["value_target"][:, 0].tolist() == [1, 50, 2, 3, 7]


@given(st.lists(st.tuples(st.integers(-40, 40), st.integers(0, 2)), min_size=1, max_size=12))
def test_advantages_follow_the_statistics_module_for_any_groups(rows):
    scores, groups = [score / 8 for score, _ in rows], [group for _, group in rows]
    found = GroupBaseline()(responses(scores, groups))["advantage"][:, 0].tolist()
    for advantage, score, group in zip(found, scores, groups, strict=True):
        own = [each for each, other in zip(scores, groups, strict=True) if other == group]
        expected = (score - fmean(own)) / (stdev(own) + 1e-4) if len(own) > 1 else 0
        assert advantage == pytest.approx(expected, abs=1e-5)


def test_equal_scores_give_exactly_nothing_however_they_round():
    assert not GroupBaseline()(responses([1000.1] * 7, [0] * 7))["advantage"].any()


def test_a_batch_with_no_groups_is_refused():
    with pytest.raises(SettingError, match="responses_per_prompt"):
        GroupBaseline()(example_batch())


def test_the_policys_lambda_follows_each_episodes_length_and_the_critics_does_not():
    batch = example_batch(1, 14)
    batch["done"] = batch["terminated"] = torch.isin(torch.arange(14), torch.tensor([0, 4, 13]))[
        None
    ]
    found = LengthAdaptiveGAE(gamma=0.9, alpha=0.5)(batch.clone())
    for steps, gae_lambda in ((slice(0, 1), 0), (slice(1, 5), 1 / 2), (slice(5, 14), 7 / 9)):
        expected = GAE(0.9, gae_lambda)(batch.clone())
        assert_close(found["advantage"][:, steps], expected["advantage"][:, steps])
    assert_close(found["value_target"], GAE(0.9, 1)(batch.clone())["value_target"])
    check_estimator(LengthAdaptiveGAE(alpha=0.5))
