import math

import gymnasium.spaces as gym
import numpy as np
import pytest
import torch
from torch import distributions as dist
from torch.testing import assert_close

from ppo_lightning.agents.continuous_heads import Beta, Gaussian, SquashedGaussian
from ppo_lightning.agents.heads import Categorical
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import Spaces

BOX = gym.Box(-2, 6, (2,))


def entry(space):
    return Spaces.from_gymnasium(BOX, space).action[0]


CASES = {
    "gaussian": (
        lambda: Gaussian(entry(BOX), -0.5),
        lambda x: [dist.Normal(v, math.exp(-0.5)) for v in x.T],
    ),
    "beta": (
        lambda: Beta(entry(BOX)),
        lambda x: [dist.Beta(*(1 + x[:, i::2].exp().log1p()).T) for i in (0, 1)],
    ),
    "ragged": (
        lambda: Categorical(entry(gym.MultiDiscrete([2, 3]))),
        lambda x: [dist.Categorical(logits=part) for part in x.split([2, 3], -1)],
    ),
    "binary": (
        lambda: Categorical(entry(gym.MultiBinary(2))),
        lambda x: [dist.Categorical(logits=part) for part in x.split(2, -1)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_log_prob_entropy_and_kl_equal_torch_distributions(case):
    head, oracle = CASES[case][0](), CASES[case][1]
    first, second = torch.randn(2, 5, head.input_size)
    old, new = head(first, None), head(second, None)
    action = head.sample(old, torch.Generator())
    assert_close(
        head.log_prob(new, action),
        sum(d.log_prob(a) for d, a in zip(oracle(second), action.T, strict=True)),
    )
    assert_close(head.entropy(new), sum(d.entropy() for d in oracle(second)))
    assert_close(head.kl(old, new), sum(map(dist.kl_divergence, oracle(first), oracle(second))))


@pytest.mark.parametrize(
    "make", [*(case[0] for case in CASES.values()), lambda: SquashedGaussian(entry(BOX))]
)
def test_samples_follow_the_scored_distribution(make):
    head = make()
    old, new = (head(torch.randn(head.input_size).expand(100_000, -1), None) for _ in range(2))
    action = head.sample(old, torch.Generator())
    log_prob = head.log_prob(old, action)
    assert_close(-log_prob.mean(), head.entropy(old)[0], atol=0.03, rtol=0)
    assert_close(
        (log_prob - head.log_prob(new, action)).mean(), head.kl(old, new)[0], atol=0.02, rtol=0.02
    )


def test_squashed_log_prob_equals_a_tanh_transform():
    head, mean, action = SquashedGaussian(entry(BOX)), torch.randn(5, 2), torch.randn(5, 2)
    oracle = dist.TransformedDistribution(dist.Normal(mean, 1), dist.TanhTransform())
    assert_close(
        head.log_prob(head(mean, None), action),
        oracle.log_prob(action.tanh()).sum(-1),
        atol=1e-3,
        rtol=0,
    )


def test_a_masked_choice_has_no_probability_and_no_gradient():
    head, logits = Categorical(entry(gym.Discrete(3))), torch.zeros(1000, 3, requires_grad=True)
    distribution = head(logits, torch.tensor([True, False, True]))
    action = head.sample(distribution, torch.Generator())
    assert set(action.flatten().tolist()) == {0, 2}
    assert head.entropy(distribution)[0].item() == pytest.approx(math.log(2))
    total = (
        head.entropy(distribution)
        + head.kl(distribution.detach(), distribution)
        + head.log_prob(distribution, action)
    )
    (total.sum() * 2**30).backward()
    assert logits.grad.isfinite().all() and not logits.grad[:, 1].any()


def test_kl_is_finite_where_probabilities_underflow():
    head = Categorical(entry(gym.Discrete(2)))
    old, new = (head(torch.tensor([0.0, low]), None) for low in (-50, -200))
    assert head.kl(old, new).item() == pytest.approx(150 * math.exp(-50), rel=1e-4, abs=0)


@pytest.mark.parametrize(("rescale", "expected"), [(True, [4, 6]), (False, [0.5, 3])])
def test_gaussian_actions_span_the_bounds(rescale, expected):
    assert (
        Gaussian(entry(BOX), rescale=rescale).to_environment(torch.tensor([0.5, 3])).tolist()
        == expected
    )


def test_bounded_heads_refuse_an_unbounded_box():
    with pytest.raises(SettingError, match="finite bounds"):
        Beta(entry(gym.Box(-np.inf, np.inf, (1,))))
