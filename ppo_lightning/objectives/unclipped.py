from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.objectives.base import Objective


class UnclippedLoss(Objective):
    """``loss = -ratio * advantage``. On an update's first step this is the policy gradient."""

    def __init__(self) -> None:
        super().__init__()

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        return {"loss": -batch["log_ratio"].exp() * batch["advantage"]}
