from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.objectives.base import Objective


class EntropyBonus(Objective):
    """``loss = -weight * entropy``: pays the policy to keep exploring.

    Args:
        weight: The PPO paper uses 0 for MuJoCo and 0.01 for Atari.
    """

    weight: Tensor

    def __init__(self, weight: float = 0.0) -> None:
        super().__init__()
        self.register_coefficient("weight", weight)

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        return {"loss": -self.weight * batch["entropy"]}
