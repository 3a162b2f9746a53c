"""A new network for the actor and the critic. From this folder it also works as a flag:

ppo-lightning fit --model.agent=custom_network.ResidualAgent --model.agent.width=32
"""

from typing import Any

from lightning.pytorch import Trainer
from torch import Tensor, nn

from ppo_lightning import PPO, ActorCritic, GymRollouts
from ppo_lightning.testing import check_agent


class Residual(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return features + super().forward(features)


class ResidualAgent(ActorCritic):
    def __init__(self, width: int = 64, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.width = width

    def make_body(self, inputs: int) -> nn.Module:
        width = self.width
        block = Residual(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU())
        return nn.Sequential(nn.Linear(inputs, width), block, nn.LayerNorm(width))


if __name__ == "__main__":
    data = GymRollouts("CartPole-v1", total_steps=5_000)
    check_agent(ResidualAgent(), data)
    model = PPO(agent=ResidualAgent())
    Trainer(devices=1).fit(model, data)
    print(f"return {model.metrics['episode/return']:.1f}")
