import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensordict import TensorDict
from torch.testing import assert_close
from torchrl.objectives.value import GAE as TorchRLGAE

from ppo_lightning import GAE, TD0, LengthAdaptiveGAE, MonteCarlo, NStep
from ppo_lightning.advantages import discounted_sum
from ppo_lightning.testing import check_estimator, example_batch

batches = st.builds(example_batch, st.integers(1, 3), st.integers(1, 40), st.integers(0, 999))
unit = st.floats(0, 1, width=32)
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def row(**keys):
    return TensorDict({k: torch.tensor([v]) for k, v in keys.items()}, [1, len(keys["done"])])


def advantage(estimator, batch):
    return estimator(batch.clone())["advantage"]


@pytest.mark.parametrize(
    ("terminated", "gae_lambda", "expected"),
    [
        (False, 1, [3.375, 4.75, 7.5]),
        (False, 0.5, [5.21875, 5.875, 7.5]),
        (False, 0, [6.5, 7, 7.5]),
        (True, 1, [1.75, 1.5, 1]),
    ],
)
def test_worked_example(terminated, gae_lambda, expected):
    batch = row(
        reward=[1.0] * 3,
        old_value=[10.0, 11, 12],
        next_value=[11.0, 12, 13],
        done=[False, False, True],
        terminated=[False, False, terminated],
    )
    assert GAE(0.5, gae_lambda)(batch)["value_target"].tolist() == [expected]


@given(batches, unit)
def test_the_ends_of_lambda_are_td0_and_monte_carlo(batch, gamma):
    steps = batch.shape[1]
    for gae_lambda, twins in (
        (0, [TD0(gamma), NStep(gamma, 1)]),
        (1, [MonteCarlo(gamma), NStep(gamma, steps)]),
    ):
        for twin in twins:
            assert_close(advantage(GAE(gamma, gae_lambda), batch), advantage(twin, batch), **CLOSE)


@given(batches, unit, unit)
def test_gae_is_the_weighted_mean_of_n_step_advantages(batch, gamma, lam):
    steps = batch.shape[1]
    weights = [(1 - lam) * lam ** (n - 1) for n in range(1, steps)] + [lam ** (steps - 1)]
    mean = sum(w * advantage(NStep(gamma, n), batch) for n, w in enumerate(weights, 1))
    assert_close(advantage(GAE(gamma, lam), batch), mean, **CLOSE)


@given(batches, unit, unit)
def test_gae_equals_torchrl(batch, gamma, lam):
    keys = {
        "reward": "reward",
        "done": "done",
        "terminated": "terminated",
        "state_value": "next_value",
    }
    nested = {
        "state_value": batch["old_value"][..., None],
        "next": {k: batch[v][..., None] for k, v in keys.items()},
    }
    oracle = TorchRLGAE(gamma=gamma, lmbda=lam, value_network=None, vectorized=False)
    expected, ours = oracle(TensorDict(nested, batch.shape)), GAE(gamma, lam)(batch)
    for key in ("advantage", "value_target"):
        assert_close(ours[key], expected[key][..., 0], **CLOSE)


@given(batches, st.none() | st.integers(1, 40), st.sampled_from(["step", "row", "all"]))
def test_a_sum_with_discounts_in_a_tensor_is_the_recurrence(batch, n, one_for):
    terms, done = batch["reward"], batch["done"]
    varied = (2 + batch["old_value"]).sigmoid()
    discount = {"step": varied, "row": varied[:, :1], "all": varied[0, 0]}[one_for]
    expected = torch.zeros_like(terms)
    for _ in range(n or batch.shape[1]):  # each turn reaches one step further
        later = torch.cat([expected[:, 1:], torch.zeros(len(batch), 1)], 1)
        expected = terms + discount * later * ~done
    assert_close(discounted_sum(terms, discount, done, n), expected, **CLOSE)


def test_n_step_sums_n_residuals():
    batch = row(
        reward=[1.0, 2, 4, 8],
        old_value=[0.0] * 4,
        next_value=[0.0] * 4,
        done=[False] * 4,
        terminated=[False] * 4,
    )
    assert advantage(NStep(0.5, 3), batch).tolist() == [[3, 6, 8, 8]]


@pytest.mark.parametrize(("to_go", "expected"), [(True, [3, 4, 5, 2]), (False, [3, 3, 5, 5])])
def test_reinforce_reads_no_value_and_leaves_out_the_unfinished_episode(to_go, expected):
    batch = row(
        reward=[1.0, 4, 4, 2, 9], done=[False, True, False, True, False], terminated=[False] * 5
    )
    result = MonteCarlo(0.5, baseline=False, reward_to_go=to_go)(batch)
    assert result["advantage"][0, :4].tolist() == expected
    assert result["valid"].tolist() == [[True, True, True, True, False]]


def test_an_episodes_whole_return_begins_after_the_padding_before_it():
    done, valid = [True, False, False, True], [True, False, True, True]
    batch = row(reward=[1.0, 0, 1, 1], done=done, terminated=done, valid=valid)
    result = MonteCarlo(0.5, baseline=False, reward_to_go=False)(batch)
    assert result["advantage"][result["valid"]].tolist() == [1, 1.5, 1.5]


def test_an_episodes_length_counts_its_steps_in_earlier_rollouts():
    done, zeros = [False, True], [0.0, 0]
    batch = row(reward=[0.0, 1], done=done, terminated=done, old_value=zeros, next_value=zeros)
    batch["episode_length"] = torch.tensor([[0, 4]])
    assert advantage(LengthAdaptiveGAE(alpha=1), batch).tolist() == [[0.75, 1]]


def with_padding(batch):
    """One row as a next-step vector environment gives it: an invalid step after each ending."""
    repeats = 1 + batch["done"][0].long()
    padded = batch[:, torch.arange(batch.shape[1]).repeat_interleave(repeats)].clone()
    padding = (repeats.cumsum(0) - 1)[repeats > 1]
    for key in ("valid", "done", "terminated"):
        padded[key][0, padding] = False
    return padded


@given(st.integers(1, 20), st.integers(0, 999))
def test_padding_changes_no_estimate(steps, seed):
    batch = example_batch(1, steps, seed)
    for estimator in (
        GAE(0.9),
        NStep(0.9, 3),
        LengthAdaptiveGAE(0.9, alpha=0.5),
        MonteCarlo(0.9, reward_to_go=False),
        MonteCarlo(0.9, baseline=False, reward_to_go=False),
    ):
        plain, padded = estimator(batch.clone()), estimator(with_padding(batch))
        for key in ("advantage", "value_target"):
            assert_close(padded[key][padded["valid"]], plain[key][plain["valid"]], **CLOSE)


@pytest.mark.parametrize(
    "estimator", [GAE(), TD0(), NStep(n=3), MonteCarlo(), MonteCarlo(baseline=False)]
)
def test_nan_after_a_termination_does_not_spread(estimator):
    check_estimator(estimator)
    batch = example_batch()
    batch["next_value"][batch["terminated"]] = torch.nan
    assert advantage(estimator, batch).isfinite().all()
