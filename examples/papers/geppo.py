"""Generalised PPO (Queeney et al., arXiv 2111.00072), which trains on the last few rollouts.

Here they count equally, and the learning rate does not adapt. ``lag`` is the ratio of the policy
as the update begins to the one that acted, and ``log_ratio`` is against the former.
"""

import torch

from ppo_lightning import GAE, PPO, Objective
from ppo_lightning.advantages import discounted_sum, td_residual


class LaggedGAE(GAE):
    """V-trace: each later step counts by its ``lag``, up to 1."""

    def forward(self, batch):
        weight, residual = batch["lag"].clamp(max=1), td_residual(batch, self.gamma)
        decay = self.gamma * self.gae_lambda * weight.roll(-1, 1)
        batch["advantage"] = discounted_sum(residual, decay, batch["done"])
        batch["value_target"] = batch["old_value"] + weight * batch["advantage"]
        return batch


class LaggedClipLoss(Objective):
    """The ratio to the policy that acted is clipped to within ``epsilon`` of ``lag``."""

    def __init__(self, epsilon: float = 0.1) -> None:
        super().__init__()
        self.register_coefficient("epsilon", epsilon)

    def forward(self, batch):
        lag, advantage = batch["lag"], batch["advantage"]
        ratio = lag * batch["log_ratio"].exp()
        clipped = ratio.clamp(lag - self.epsilon, lag + self.epsilon)
        return {"loss": -torch.minimum(ratio * advantage, clipped * advantage)}


class GePPO(PPO):
    def __init__(self, rollouts: int = 4, **kwargs) -> None:
        """Give it a ``LaggedGAE`` and a ``LaggedClipLoss``."""
        super().__init__(**kwargs)
        self.rollouts, self.recent = rollouts, []

    @torch.no_grad()
    def prepare(self, rollout):
        self.recent = [super().prepare(rollout).clone(), *self.recent][: self.rollouts]
        batch = torch.cat(self.recent)
        now = self.agent(self.samples(batch)).reshape(batch.shape)
        batch["lag"] = now["log_ratio"].exp()
        batch["old_log_prob"], batch["old_distribution"] = now["log_prob"], now["distribution"]
        batch["old_value"], batch["next_value"] = self.agent.values(batch)
        return batch

    def move_normalizers(self, batch):
        super().move_normalizers(self.recent[0])  # the others have been counted
