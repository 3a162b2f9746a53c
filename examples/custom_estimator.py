"""A new advantage estimator. From this folder it also works as a flag:

ppo-lightning fit --model.estimator=custom_estimator.BoundedGAE --model.estimator.limit=2
"""

from lightning.pytorch import Trainer
from tensordict import TensorDict

from ppo_lightning import PPO, AdvantageEstimator, GymRollouts
from ppo_lightning.advantages import discounted_sum, td_residual
from ppo_lightning.testing import check_estimator


class BoundedGAE(AdvantageEstimator):
    """GAE on clipped TD residuals, so that one surprise cannot dominate an update."""

    def __init__(self, gamma: float = 0.99, gae_lambda: float = 0.95, limit: float = 5.0) -> None:
        super().__init__(gamma)
        self.gae_lambda = gae_lambda
        self.limit = limit

    def forward(self, batch: TensorDict) -> TensorDict:
        residual = td_residual(batch, self.gamma).clamp(-self.limit, self.limit)
        batch["advantage"] = discounted_sum(residual, self.gamma * self.gae_lambda, batch["done"])
        batch["value_target"] = batch["advantage"] + batch["old_value"]
        return batch


if __name__ == "__main__":
    check_estimator(BoundedGAE())
    model = PPO(estimator=BoundedGAE())
    Trainer(devices=1).fit(model, GymRollouts("CartPole-v1", total_steps=5_000))
    print(f"return {model.metrics['episode/return']:.1f}")
