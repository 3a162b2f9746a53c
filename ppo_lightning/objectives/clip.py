import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.objectives.base import Objective
from ppo_lightning.objectives.means import Mean, require_mean


class ClipLoss(Objective):
    """PPO's clipped surrogate (Schulman et al., arXiv 1707.06347).

    ``loss = -min(ratio * advantage, clamp(ratio, 1 - epsilon, 1 + epsilon_high) * advantage)``

    Args:
        epsilon: How far the ratio may move before it stops earning. Usually 0.1 to 0.3.
        epsilon_high: How far it may rise, if that differs. DAPO (arXiv 2503.14476) uses 0.28, so
            that unlikely tokens can gain more.
        average_over: For a language model: ``tokens``, ``responses``, or by a ``constant``.
    """

    epsilon: Tensor

    def __init__(
        self, epsilon: float = 0.2, epsilon_high: float | None = None, average_over: Mean = "tokens"
    ) -> None:
        super().__init__()
        require_mean(average_over)
        self.average_over = average_over
        self.register_coefficient("epsilon", epsilon)
        if epsilon_high is not None:  # otherwise the name stays free for a subclass
            self.register_coefficient("epsilon_high", epsilon_high)

    def forward(self, batch: TensorDict) -> dict[str, Tensor]:
        ratio, advantage = self.ratio(batch), batch["advantage"]
        high = getattr(self, "epsilon_high", self.epsilon)
        clipped = ratio.clamp(1 - self.epsilon, 1 + high)
        return {
            "loss": -torch.minimum(ratio * advantage, clipped * advantage),
            "clip_fraction": (clipped != ratio).float(),
        }

    def ratio(self, batch: TensorDict) -> Tensor:
        return batch["log_ratio"].exp()
