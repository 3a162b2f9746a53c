import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.transforms.base import Transform


class ReuseRollouts(Transform):
    """Trains on the last few rollouts together, as GePPO does (Queeney et al., arXiv 2111.00072).

    Earlier rollouts become further rows of the batch. The algorithm values their steps again, and
    weighs each by how much likelier its action has become. List it after the other transforms.

    Args:
        rollouts: How many, the newest included; up to 100. An epoch is this many times as long.
    """

    def __init__(self, rollouts: int = 4) -> None:
        super().__init__()
        require_range("rollouts", rollouts, 1, 100)
        self.rollouts = rollouts

    @property
    def rows_factor(self) -> int:
        return self.rollouts

    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        if "turn_end" in batch.keys():
            raise SettingError(
                "ReuseRollouts cannot join a language model's rollouts, whose sizes and groups "
                "differ; raise update_epochs instead"
            )
        # At first it stands in for the earlier ones too, so that one graph serves every update.
        joined, rows = TensorDict.cat([batch] * self.rollouts), len(batch)
        columns = {str(key): each for key, each in joined.items(True, leaves_only=True)}
        recent = {key: each[:-rows] for key, each in columns.items()}
        if _shapes(self.local_state) == _shapes(recent):  # a resume may have changed the sizes
            for key, each in columns.items():
                each[rows:] = self.local_state[key]
        self.local_state = {key: each[:-rows].clone() for key, each in columns.items()}
        return joined


def _shapes(columns: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: each.shape for key, each in columns.items()}
