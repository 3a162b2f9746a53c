"""Simple Policy Optimization (Xie et al., arXiv 2401.16025).

A clipped ratio has no gradient, so nothing brings it back. Here a penalty does.
"""

from ppo_lightning import Objective


class SPOLoss(Objective):
    """``loss = -ratio * advantage + |advantage| * (ratio - 1)**2 / (2 * epsilon)``"""

    def __init__(self, epsilon: float = 0.2) -> None:
        super().__init__()
        self.register_coefficient("epsilon", epsilon)

    def forward(self, batch):
        ratio, advantage = batch["log_ratio"].exp(), batch["advantage"]
        penalty = advantage.abs() * (ratio - 1).square() / (2 * self.epsilon)
        return {"loss": penalty - ratio * advantage}
