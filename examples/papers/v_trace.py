"""V-trace (Espeholt et al., arXiv 1802.01561), with both of its bounds at 1.

After an epoch, the rollout is off-policy. Truncated ratios correct the critic's targets for that.
"""

from ppo_lightning import GAE
from ppo_lightning.advantages import discounted_sum, td_residual


class VTrace(GAE):
    needs_log_ratio = True

    def forward(self, batch):
        weight, residual = batch["log_ratio"].exp().clamp(max=1), td_residual(batch, self.gamma)
        # The advantage leaves out its own step's weight, since the policy loss has that ratio.
        decay = self.gamma * self.gae_lambda * weight.roll(-1, 1)
        batch["advantage"] = advantage = discounted_sum(residual, decay, batch["done"])
        batch["value_target"] = batch["old_value"] + weight * advantage
        return batch
