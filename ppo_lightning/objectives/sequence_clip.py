import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import valid_steps
from ppo_lightning.objectives.clip import ClipLoss
from ppo_lightning.objectives.means import require_responses


class SequenceClipLoss(ClipLoss):
    """The clipped surrogate with one ratio for a whole response (GSPO, arXiv 2507.18071).

    ``ratio = exp(mean of log_ratio over the response)``, and the loss is averaged over responses.

    Args:
        epsilon: How far the ratio may fall. A mean moves far less than one token's ratio does.
        epsilon_high: How far it may rise. With None, as far as it may fall.
        per_token: Take the mean of ``log_ratio``. Otherwise its sum, as RLOO does.
    """

    def __init__(
        self, epsilon: float = 3e-4, epsilon_high: float | None = 4e-4, per_token: bool = True
    ) -> None:
        super().__init__(epsilon, epsilon_high, average_over="responses")
        self.per_token = per_token

    def ratio(self, batch: TensorDict) -> Tensor:
        require_responses("SequenceClipLoss", batch)
        valid = valid_steps(batch)
        log_ratio = torch.where(valid, batch["log_ratio"], 0).sum(-1, keepdim=True)
        if self.per_token:
            log_ratio = log_ratio / valid.sum(-1, keepdim=True).clamp(min=1)
        return log_ratio.exp().expand_as(valid)
