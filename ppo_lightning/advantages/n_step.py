from tensordict import TensorDict

from ppo_lightning.advantages.base import AdvantageEstimator
from ppo_lightning.advantages.sums import discounted_sum, td_residual
from ppo_lightning.errors import require_range


class NStep(AdvantageEstimator):
    """``advantage[t] = sum over l = 0 .. n-1 of gamma**l * td_residual[t + l]``

    Args:
        gamma: The discount.
        n: Rewards seen before the critic takes over. More raise variance and lower bias.
    """

    def __init__(self, gamma: float = 0.99, n: int = 5) -> None:
        super().__init__(gamma)
        require_range("n", n, 1)
        self.n = n

    def forward(self, batch: TensorDict) -> TensorDict:
        residual = td_residual(batch, self.gamma)
        batch["advantage"] = discounted_sum(residual, self.gamma, batch["done"], self.n)
        batch["value_target"] = batch["advantage"] + batch["old_value"]
        return batch


class TD0(NStep):
    """The one-step TD residual: least variance, and most bias from the critic.

    Args:
        gamma: The discount.
    """

    def __init__(self, gamma: float = 0.99) -> None:
        super().__init__(gamma, n=1)
