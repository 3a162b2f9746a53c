"""V-trace (Espeholt et al., arXiv 1802.01561), with both of its bounds at 1.

After an epoch, the rollout is off-policy. Truncated ratios correct the critic's targets for that.
"""

import torch

from ppo_lightning import GAE
from ppo_lightning.advantages import td_residual


class VTrace(GAE):
    needs_log_ratio = True

    def forward(self, batch):
        weight, residual = batch["log_ratio"].exp().clamp(max=1), td_residual(batch, self.gamma)
        carried = self.gamma * self.gae_lambda * ~batch["done"]
        # The advantage leaves out its own step's weight, since the policy loss has that ratio.
        advantage, later = torch.zeros_like(residual), 0
        for step in reversed(range(batch.shape[1])):
            advantage[:, step] = residual[:, step] + carried[:, step] * later
            later = weight[:, step] * advantage[:, step]
        batch["advantage"] = advantage
        batch["value_target"] = batch["old_value"] + weight * advantage
        return batch
