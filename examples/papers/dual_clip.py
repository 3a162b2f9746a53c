"""Dual-clip PPO (Ye et al., arXiv 1912.09729).

With a negative advantage, PPO's loss grows with the ratio without bound. This caps it.
"""

import torch

from ppo_lightning import ClipLoss


class DualClipLoss(ClipLoss):
    """Where the advantage is negative, the surrogate is at least ``bound * advantage``."""

    def __init__(self, epsilon: float = 0.2, bound: float = 3.0) -> None:
        super().__init__(epsilon)
        self.register_coefficient("bound", bound)

    def forward(self, batch):
        terms, advantage = super().forward(batch), batch["advantage"]
        capped = torch.minimum(terms["loss"], -self.bound * advantage)
        return terms | {"loss": torch.where(advantage < 0, capped, terms["loss"])}
