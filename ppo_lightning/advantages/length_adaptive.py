from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages.base import AdvantageEstimator
from ppo_lightning.advantages.sums import discounted_sum, sum_so_far, td_residual
from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import require_positive, require_range


class LengthAdaptiveGAE(AdvantageEstimator):
    """GAE with one lambda for the critic, and another for the policy (VAPO, arXiv 2504.05118).

    The policy's is ``max(0, 1 - 1 / (alpha * length))``, by the length of the step's episode.
    With the paper's ``alpha`` of 0.05, a response of up to 20 tokens gets lambda 0, and its
    advantages lean wholly on the critic. Raise ``alpha`` for short responses.

    Args:
        gamma: The discount.
        alpha: The policy looks about this share of the episode ahead before the critic takes over.
        critic_lambda: The lambda of ``value_target``. With 1, the critic learns the rewards seen.
    """

    def __init__(self, gamma: float = 1.0, alpha: float = 0.05, critic_lambda: float = 1.0) -> None:
        super().__init__(gamma)
        require_positive("alpha", alpha)
        require_range("critic_lambda", critic_lambda, 0, 1)
        self.alpha = alpha
        self.critic_lambda = critic_lambda

    def forward(self, batch: TensorDict) -> TensorDict:
        residual, done = td_residual(batch, self.gamma), batch["done"]
        policy_lambda = (1 - 1 / (self.alpha * _episode_length(batch))).clamp(min=0)
        batch["advantage"] = discounted_sum(residual, self.gamma * policy_lambda, done)
        errors = discounted_sum(residual, self.gamma * self.critic_lambda, done)
        batch["value_target"] = errors + batch["old_value"]
        return batch


def _episode_length(batch: TensorDict) -> Tensor:
    """For each step. An episode that outlives the rollout counts its steps in this one."""
    steps, done = valid_steps(batch).float(), batch["done"]
    length = sum_so_far(steps, 1, done) + discounted_sum(steps, 1, done) - steps
    if "episode_length" in batch.keys():  # which also counts those of earlier rollouts
        length = length.maximum(discounted_sum(batch["episode_length"].float(), 1, done))
    return length
