from abc import ABC, abstractmethod
from collections.abc import Mapping

from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.runtime.recorded import Recorded


class Transform(nn.Module, ABC, metaclass=Recorded):
    """Runs once per rollout, after the agent has annotated it and before the estimator.

    State that all processes share belongs in buffers; state of this process's own environments
    belongs in ``local_state``. Checkpoints hold both.

    One that learns also writes ``loss(minibatch)``, which returns what an objective does, and may
    run the algorithm's agent as ``self.agent``. ``build(spaces)``, if it has one, makes its layers.
    """

    #: Whether it reads ``next_observation`` of images, which are otherwise mostly left blank.
    needs_next_observations = False

    def __init__(self) -> None:
        super().__init__()
        self.local_state: dict[str, Tensor] = {}

    @abstractmethod
    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        """Return the changed ``[B, T]`` batch. ``gamma`` is the estimator's discount."""

    def before_training(self, env_steps: int) -> None:
        """Called as each ``fit`` begins, with the steps that the model has taken so far."""

    def source_digests(self) -> dict[str, str]:
        """A digest of each file that it reads, by name. It is asked after ``build``."""
        return {}

    def metrics(self) -> dict[str, float]:
        """Figures about the latest rollout, logged under the class's name in snake case."""
        return {}

    def adapt(self, metrics: Mapping[str, float]) -> None:
        """Called once after each update, with that rollout's metrics averaged over processes."""
