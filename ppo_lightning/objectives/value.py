import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.errors import require_positive
from ppo_lightning.objectives.base import Objective


class ValueLoss(Objective):
    """``loss = weight * (value - value_target)**2``

    A ``ValueHead`` puts its own ``error`` in the square's place.

    Args:
        weight: The critic's share of the gradient. Usually 0.25 to 1.
        clip: If set, the value earns nothing by moving further than this from ``old_value``. The
            loss takes the larger of two errors: the value's, and the clamped value's. It is in the
            rewards' units, whatever the value head.
    """

    weight: Tensor
    clip: Tensor | None

    def __init__(self, weight: float = 0.5, clip: float | None = None) -> None:
        super().__init__()
        self.register_coefficient("weight", weight)
        if clip is None:
            self.clip = None
        else:
            require_positive("clip", clip)
            self.register_coefficient("clip", clip)

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        value, target = batch["value"], batch["value_target"]
        error = squared = (value - target).square()
        if self.clip is not None:
            clipped = value.clamp(batch["old_value"] - self.clip, batch["old_value"] + self.clip)
            error = torch.maximum(squared, (clipped - target).square())
        if "value_error" in batch.keys():
            error = torch.where(
                error > squared, batch["value_error"].detach(), batch["value_error"]
            )
        return {"loss": self.weight * error}
