import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.objectives.base import Objective


class ClipLoss(Objective):
    """PPO's clipped surrogate (Schulman et al., arXiv 1707.06347).

    ``loss = -min(ratio * advantage, clamp(ratio, 1 - epsilon, 1 + epsilon) * advantage)``

    Args:
        epsilon: How far the ratio may move before it stops earning. Usually 0.1 to 0.3.
    """

    epsilon: Tensor

    def __init__(self, epsilon: float = 0.2) -> None:
        super().__init__()
        self.register_coefficient("epsilon", epsilon)

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        ratio, advantage = batch["log_ratio"].exp(), batch["advantage"]
        clipped = ratio.clamp(1 - self.epsilon, 1 + self.epsilon)
        return {
            "loss": -torch.minimum(ratio * advantage, clipped * advantage),
            "clip_fraction": (clipped != ratio).float(),
        }
