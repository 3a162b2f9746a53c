import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages.base import AdvantageEstimator
from ppo_lightning.advantages.sums import discounted_sum, sum_so_far
from ppo_lightning.batch import episode_ends, valid_steps


class MonteCarlo(AdvantageEstimator):
    """The discounted return, less the critic's value if there is a baseline.

    The baseline adds no bias, since it depends on the state alone.

    Without one this is REINFORCE's return, and ``value_loss`` may be None. Nothing is then
    bootstrapped, so a truncated episode counts as finished. Steps whose episode outlives the
    rollout are left out through ``valid``. That favours short episodes, so use rollouts much longer
    than an episode.

    Args:
        gamma: The discount.
        baseline: Subtract ``old_value``, and bootstrap where an episode or the rollout is cut.
        reward_to_go: Count rewards from the step on. Otherwise every step gets the return of its
            episode's first step in this rollout.
    """

    def __init__(
        self, gamma: float = 0.99, baseline: bool = True, reward_to_go: bool = True
    ) -> None:
        super().__init__(gamma)
        self.baseline = baseline
        self.reward_to_go = reward_to_go
        self.needs_values = baseline

    def forward(self, batch: TensorDict) -> TensorDict:
        reward, done, valid = batch["reward"], batch["done"], valid_steps(batch)
        if self.baseline:
            stops = done.clone()
            stops[..., -1] = True
            future = torch.where(stops & ~batch["terminated"], batch["next_value"], 0)
            reward = reward + self.gamma * future
        else:
            finishes = episode_ends(batch).flip(-1).cumsum(-1).flip(-1) > 0
            batch["valid"] = valid & finishes

        returns = discounted_sum(reward, self.gamma, done)
        if not self.reward_to_go:
            returns = returns.gather(-1, _episode_start(done, valid))
        batch["advantage"] = returns - batch["old_value"] if self.baseline else returns.clone()
        batch["value_target"] = returns
        return batch


def _episode_start(done: Tensor, valid: Tensor) -> Tensor:
    """For each step, the index at which its episode enters the rollout, after any padding."""
    is_first = valid & (sum_so_far(valid.float(), 1, done) == 1)
    index = torch.arange(done.shape[-1], device=done.device)
    return torch.where(is_first, index, 0).cummax(-1).values
