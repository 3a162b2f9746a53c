from collections.abc import Mapping

from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.agents.continuous_heads import Gaussian
from ppo_lightning.errors import SettingError, require_positive
from ppo_lightning.transforms.base import Transform

#: A schedule may end at 0, which no deviation can be.
LEAST_SHARE = 1e-3


class HoldNoise(Transform):
    """Sets the size of a Gaussian policy's noise, and leaves its split among actions to learning.

    After each update, the deviations are scaled so that their geometric mean is ``share`` times
    the initial one. A schedule on ``hold_noise/share`` then decides how long the policy explores.

    Args:
        share: Of the deviation that ``initial_log_std`` gives.
    """

    agent: Agent
    share: Tensor
    needs_agent = True

    def __init__(self, share: float = 1.0) -> None:
        super().__init__()
        require_positive("share", share)
        self.register_coefficient("share", share)

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        if not self._heads():
            raise SettingError("HoldNoise needs a Gaussian head, for Box actions; leave it out")
        return batch

    def adapt(self, metrics: Mapping[str, float]) -> None:
        for head in self._heads():
            if head.log_std.requires_grad:
                wanted = head.initial_log_std + self.share.clamp(min=LEAST_SHARE).log()
                head.log_std.add_(wanted - head.log_std.mean())

    def _heads(self) -> list[Gaussian]:
        return [each for each in self.agent.modules() if isinstance(each, Gaussian)]
