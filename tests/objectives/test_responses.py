"""Objectives and means for minibatches whose rows are responses."""

import math

import pytest
import torch
from tensordict import TensorDict

from ppo_lightning import ClipLoss, ReferenceKLLoss, SequenceClipLoss
from ppo_lightning.errors import SettingError
from ppo_lightning.objectives.base import reduce_terms
from ppo_lightning.testing import check_objective, example_batch

VALID = [[True, True, True], [True, False, False], [False, False, False]]


def loss(objective, **columns):
    columns = {"valid": VALID, "log_ratio": [[0.0] * 3] * 3} | columns
    batch = TensorDict({key: torch.as_tensor(value) for key, value in columns.items()}, [3, 3])
    return float(reduce_terms(objective, batch)["loss"])


@pytest.mark.parametrize(
    ("over", "expected"), [("tokens", 16 / 4), ("responses", (2 + 10) / 2), ("constant", 16 / 9)]
)
def test_each_mean_has_its_own_divisor(over, expected):
    advantage = [[1.0, 2, 3], [10, math.nan, 5], [7, 7, 7]]
    assert loss(ClipLoss(average_over=over), advantage=advantage) == pytest.approx(-expected)


def test_the_upper_clip_is_its_own():
    log_ratio = torch.tensor([[2.0, 0.5, 1.25], [1, 1, 1], [1, 1, 1]]).log()
    advantage = [[1.0, -1, 1], [0, 0, 0], [0, 0, 0]]
    found = loss(ClipLoss(0.2, 0.28), log_ratio=log_ratio, advantage=advantage)
    assert found == pytest.approx(-(1.28 - 0.8 + 1.25) / 4)


@pytest.mark.parametrize(("per_token", "first"), [(True, 2), (False, 3)])
def test_a_response_has_one_ratio(per_token, first):
    log_ratio = torch.tensor([[1.0, 2, 4], [0.25, 9, 9], [9, 9, 9]]).log()
    advantage = [[1.0] * 3, [-1.0] * 3, [5.0] * 3]
    found = loss(SequenceClipLoss(0.5, 2, per_token), log_ratio=log_ratio, advantage=advantage)
    assert found == pytest.approx(-(first - 0.5) / 2)


@pytest.mark.parametrize(("weighed", "ratio"), [(True, 3), (False, 1)])
def test_the_kl_to_the_reference_is_the_low_variance_estimate(weighed, ratio):
    numbers = {"reference_log_prob": 0.5, "log_prob": 0.25, "log_ratio": 3.0}
    columns = {key: torch.full((3, 3), value).log() for key, value in numbers.items()}
    expected = 0.1 * ratio * (2 - math.log(2) - 1)
    assert loss(ReferenceKLLoss(0.1, weighed), **columns) == pytest.approx(expected)


@pytest.mark.parametrize("objective", [SequenceClipLoss(), ClipLoss(average_over="responses")])
def test_it_keeps_the_contract_on_responses_and_refuses_single_steps(objective):
    check_objective(objective)
    with pytest.raises(SettingError, match="whole responses"):
        reduce_terms(objective, example_batch().reshape(-1))


def test_an_unknown_mean_and_a_missing_reference_are_refused():
    with pytest.raises(SettingError, match="not one of tokens, responses, constant"):
        ClipLoss(average_over="rows")
    with pytest.raises(SettingError, match="reference=true"):
        reduce_terms(ReferenceKLLoss(), example_batch())
