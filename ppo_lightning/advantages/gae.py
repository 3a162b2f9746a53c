from tensordict import TensorDict

from ppo_lightning.advantages.base import AdvantageEstimator
from ppo_lightning.advantages.sums import discounted_sum, td_residual
from ppo_lightning.errors import require_range


class GAE(AdvantageEstimator):
    """Generalised advantage estimation (Schulman et al., arXiv 1506.02438).

    ``advantage[t] = sum over l >= 0 of (gamma * gae_lambda)**l * td_residual[t + l]``

    Args:
        gamma: The discount.
        gae_lambda: 0 leans on the critic (least variance, most bias); 1 on the rewards seen.
            Usually 0.9 to 0.99.
    """

    def __init__(self, gamma: float = 0.99, gae_lambda: float = 0.95) -> None:
        super().__init__(gamma)
        require_range("gae_lambda", gae_lambda, 0, 1)
        self.gae_lambda = gae_lambda

    def forward(self, batch: TensorDict) -> TensorDict:
        residual = td_residual(batch, self.gamma)
        batch["advantage"] = discounted_sum(residual, self.gamma * self.gae_lambda, batch["done"])
        batch["value_target"] = batch["advantage"] + batch["old_value"]
        return batch
