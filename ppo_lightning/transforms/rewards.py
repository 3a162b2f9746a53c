"""Rewards as the estimator sees them. Logged returns stay in the environment's own reward."""

import torch
from tensordict import TensorDict

from ppo_lightning.advantages.sums import sum_so_far
from ppo_lightning.batch import valid_steps
from ppo_lightning.errors import require_positive
from ppo_lightning.runtime.moments import RunningMoments
from ppo_lightning.transforms.base import Transform


class ScaleRewards(Transform):
    """Divides rewards by the running deviation of the discounted return, so values stay near 1.

    Args:
        limit: Scaled rewards are clipped to plus or minus this.
    """

    def __init__(self, limit: float = 10.0) -> None:
        super().__init__()
        require_positive("limit", limit)
        self.limit = limit
        self.returns = RunningMoments()

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        reward, done = batch["reward"], batch["done"]
        terms = reward.clone()
        if "return" in self.local_state:
            terms[:, 0] += gamma * self.local_state["return"].to(terms.device)
        so_far = sum_so_far(terms, gamma, done)
        self.local_state["return"] = torch.where(done[:, -1], 0, so_far[:, -1])
        self.returns.update(so_far[valid_steps(batch)])
        batch["reward"] = (reward / self.returns.std).clamp(-self.limit, self.limit)
        return batch

    def metrics(self) -> dict[str, float]:
        return {"return_std": float(self.returns.std)}


class ClipRewards(Transform):
    """Clips each reward, as is usual for Atari.

    Args:
        limit: Rewards are clipped to plus or minus this.
    """

    def __init__(self, limit: float = 1.0) -> None:
        super().__init__()
        require_positive("limit", limit)
        self.limit = limit

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        batch["reward"] = batch["reward"].clamp(-self.limit, self.limit)
        return batch
