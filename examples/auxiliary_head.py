"""An auxiliary head: the agent adds a key, and an objective with a learnable weight reads it."""

import torch
from lightning.pytorch import Trainer
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning import PPO, ActorCritic, GymRollouts, Objective
from ppo_lightning.spaces import Spaces


class RewardPredictingAgent(ActorCritic):
    def build(self, spaces: Spaces, *, critic: bool) -> None:
        super().build(spaces, critic=critic)
        self.reward_head = nn.Linear(self.actor_tower.size, 1)

    def score(self, batch: TensorDict) -> TensorDict:
        batch = super().score(batch)
        batch["predicted_reward"] = self.reward_head(batch["features"]).squeeze(-1)
        return batch


class RewardPrediction(Objective):
    """A Gaussian negative log-likelihood, whose learned precision weighs the squared error."""

    def __init__(self) -> None:
        super().__init__()
        self.log_weight = nn.Parameter(torch.zeros(()))

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        error = (batch["predicted_reward"] - batch["reward"]).square()
        weight = self.log_weight.exp()
        return {"loss": weight * error - self.log_weight, "error": error, "weight": weight}


if __name__ == "__main__":
    model = PPO(agent=RewardPredictingAgent(), extra_objectives={"reward": RewardPrediction()})
    Trainer(devices=1).fit(model, GymRollouts("Pendulum-v1", total_steps=5_000))
    print(f"error {model.metrics['reward/error']:.2f}, weight {model.metrics['reward/weight']:.2f}")
