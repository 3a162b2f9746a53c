from abc import ABC, abstractmethod
from collections.abc import Mapping

from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.runtime.recorded import Recorded


class Transform(nn.Module, ABC, metaclass=Recorded):
    """Runs once per rollout, after the agent has annotated it and before the estimator.

    State that all processes share belongs in buffers; state of this process's own environments
    belongs in ``local_state``. Checkpoints hold both.
    """

    def __init__(self) -> None:
        super().__init__()
        self.local_state: dict[str, Tensor] = {}

    @abstractmethod
    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        """Return the changed ``[B, T]`` batch. ``gamma`` is the estimator's discount."""

    def metrics(self) -> dict[str, float]:
        """Figures about the latest rollout, logged under the class's name in snake case."""
        return {}

    def adapt(self, metrics: Mapping[str, float]) -> None:
        """Called once after each update, with that rollout's metrics averaged over processes."""
