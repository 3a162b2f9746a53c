"""A new policy objective. From this folder it also works as a flag:

ppo-lightning fit --config cartpole --model.policy_loss=custom_objective.QuadraticPenalty
"""

from lightning.pytorch import Trainer
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning import PPO, GymRollouts, Objective
from ppo_lightning.testing import check_objective


class QuadraticPenalty(Objective):
    """Pays for the squared distance of the ratio from 1, instead of clipping it."""

    def __init__(self, strength: float = 2.5) -> None:
        super().__init__()
        self.strength = strength

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        ratio = batch["log_ratio"].exp()
        drift = (ratio - 1).square()
        return {"loss": self.strength * drift - ratio * batch["advantage"], "drift": drift}


if __name__ == "__main__":
    check_objective(QuadraticPenalty())
    model = PPO(policy_loss=QuadraticPenalty())
    Trainer(devices=1).fit(model, GymRollouts("CartPole-v1", total_steps=5_000))
    print(f"drift {model.metrics['policy_loss/drift']:.4f}")
