"""Whether rewards are paid later than they are earned.

A ridge regression predicts each reward from its own step, and another from earlier steps. It is a
finding if, on steps that neither was fitted to, the second has significantly less than half the
first one's squared error.
"""

from typing import NamedTuple

import torch
from scipy.stats import ttest_1samp
from torch import Tensor

from ppo_lightning.checking.diagnosis import ALPHA, FEWEST_STEPS, Finding
from ppo_lightning.checking.features import expanded, standardized
from ppo_lightning.checking.transitions import Transitions

LONGEST_DELAY = 128
#: Random features for a regression over steps, and for one over episodes, which are fewer.
WAVES, EPISODE_WAVES = 192, 8
RIDGE = 1.0
#: Neighbouring steps' errors are alike, so the t-test takes the means of so many stretches.
BLOCKS = 40
#: For a return that is paid at the end: how many episodes it takes, and how long they must be.
FEWEST_EPISODES, SHORTEST_EPISODE = 20, 10


class Comparison(NamedTuple):
    """The shares of the variance that each regression explains."""

    earlier: float
    own: float

    def __str__(self) -> str:
        return f"{self.earlier:.1%} of its variance, and its own step {max(self.own, 0):.1%}"


def reward_late(steps: Transitions) -> Finding | str | None:
    count = len(steps.reward)
    if count < FEWEST_STEPS:
        return f"{count:,} steps are too few to judge whether rewards come late."
    # An episode's last reward often follows another rule, or settles what is owed.
    ordinary = steps.reward[~steps.done]
    if not ordinary.any():
        return _paid_at_the_end(steps)
    return _delayed(steps) if ordinary.max() > ordinary.min() else None


def _delayed(steps: Transitions) -> Finding | None:
    features = _with_constant(expanded(_described(steps), WAVES))
    reward = standardized(steps.reward[:, None])[:, 0].double()
    # How far ahead each step has a reward that is not its episode's last.
    reach = (steps.remaining - 1).clamp(max=LONGEST_DELAY)
    delay = _likeliest_delay(features, reward, reach)
    if not delay:
        return None
    earned = (reach >= delay).nonzero().flatten()
    paid = earned + delay
    found = _compare(features[earned], features[paid], reward[paid], ALPHA / LONGEST_DELAY)
    if found is None:
        return None
    return Finding(
        "reward_late",
        f"The reward comes about {delay} step{'s' if delay > 1 else ''} late: what happened then "
        f"explains {found}. Return each reward from the step that earns it. If the delay belongs "
        "to the task, put what is pending into the observation, or add --model.agent.memory=gru, "
        "and raise --model.estimator.gae_lambda.",
    )


def _likeliest_delay(features: Tensor, reward: Tensor, reach: Tensor) -> int:
    """By generalised cross-validation. Each shorter delay adds steps to the same Gram matrix."""
    delays, (count, width) = torch.arange(LONGEST_DELAY + 1), features.shape
    usable = reach[:, None] >= delays
    ahead = (torch.arange(count)[:, None] + delays).clamp(max=count - 1)
    targets = reward[ahead] * usable
    moments, gram = features.T @ targets, RIDGE * torch.eye(width).double()
    unexplained = {0: torch.inf}
    for delay in reversed(delays.tolist()):
        added = features[reach == delay]
        gram += added.T @ added
        target = targets[usable[:, delay], delay]
        if len(target) >= max(2 * width, FEWEST_STEPS / 2) and target.max() > target.min():
            moment = moments[:, delay]
            error = target.square().sum() - moment @ _solve(gram, moment)
            freedom = (len(target) - width) ** 2 / len(target)
            unexplained[delay] = float(error / freedom / target.var())
    return min(unexplained, key=unexplained.__getitem__)


def _paid_at_the_end(steps: Transitions) -> Finding | None:
    """Whether the last reward is a sum over the episode, and no verdict on how it ended."""
    ends = steps.done.nonzero().flatten()
    returns = steps.reward[ends].double()
    episode = torch.cat([torch.zeros(1), steps.remaining[:-1] == 0]).cumsum(0).long()
    lengths = episode.bincount()[episode[ends]]
    if len(ends) < FEWEST_EPISODES or lengths.median() < SHORTEST_EPISODE:
        return None
    if (returns == 0).double().mean() > 0.1:  # a prize for success, which may depend on the time
        return None
    own = _with_constant(expanded(_described(steps)[ends], EPISODE_WAVES))
    if len(ends) < 3 * own.shape[1]:  # or it would fit poorly, whatever the reward
        return None
    features = torch.cat([steps.observation, steps.action], 1)
    features = _with_constant(expanded(features, EPISODE_WAVES))
    sums = features.new_zeros(int(episode[-1]) + 1, features.shape[1])
    sums = sums.index_add(0, episode, features)[episode[ends]]
    found = _compare(_with_constant(standardized(sums)), own, returns, ALPHA)
    if found is None:
        return None
    return Finding(
        "reward_late",
        f"The only reward comes at the end of about {int(lengths.median()):,} steps, but is earned "
        f"along the way: the sum of the episode's steps explains {found}. Pay each step its own "
        "part. If that cannot be done, put the total so far into the observation, and raise "
        "--model.estimator.gamma and gae_lambda.",
    )


def _compare(earlier: Tensor, own: Tensor, reward: Tensor, alpha: float) -> Comparison | None:
    """None unless ``earlier`` halves the error of ``own``, and that of the mean reward."""
    if reward.max() == reward.min():
        return None
    centred = reward - reward.mean()
    errors = torch.stack([_errors(earlier, centred), _errors(own, centred), centred.square()])
    blocks = errors.tensor_split(min(BLOCKS, len(reward)), dim=1)
    means = torch.stack([block.mean(1) for block in blocks])
    margins = (means[:, 1:] / 2 - means[:, :1]).numpy()
    if not (ttest_1samp(margins, 0, alternative="greater").pvalue < alpha).all():
        return None
    return Comparison(*(1 - errors[:2].mean(1) / errors[2].mean()).tolist())


def _errors(features: Tensor, target: Tensor) -> Tensor:
    """Squared errors in each of five stretches, of a ridge regression on the other four."""
    folds = list(zip(features.tensor_split(5), target.tensor_split(5), strict=True))
    grams = [x.T @ x for x, _ in folds]
    gram, moment = sum(grams, RIDGE * torch.eye(features.shape[1])), features.T @ target
    errors = [
        x @ _solve(gram - held_out, moment - x.T @ y) - y
        for (x, y), held_out in zip(folds, grams, strict=True)
    ]
    return torch.cat(errors).square()


def _solve(gram: Tensor, moment: Tensor) -> Tensor:
    return torch.cholesky_solve(moment[:, None], torch.linalg.cholesky(gram))[:, 0]


def _described(steps: Transitions) -> Tensor:
    """All that a step's reward can be computed from, if the observation is the state."""
    change = steps.next_observation - steps.observation
    return torch.cat([steps.observation, change, steps.action, steps.terminated[:, None]], 1)


def _with_constant(features: Tensor) -> Tensor:
    return torch.cat([features, torch.ones(len(features), 1)], 1).double()
