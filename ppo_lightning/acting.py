"""What a collector needs from an agent, so that neither imports the other."""

from typing import NamedTuple, Protocol

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.spaces import Arrays


class Decision(NamedTuple):
    """One step's actions for ``B`` environments."""

    action: dict[str, Tensor]  #: by entry name, within bounds, as the environment takes it
    record: dict[str, Tensor | TensorDict]  #: what the batch keeps: the sample, its distribution
    state: Tensor  #: recurrent state after the step, ``[B, state_size]``


class Actor(Protocol):
    """Acts for one rollout, on NumPy arrays, and remembers what it sampled."""

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        """The next actions, as the environments take them."""

    def finish(self) -> tuple[TensorDict, Tensor]:
        """The ``[B, T]`` records, and the recurrent state after the last step."""


class Acting(Protocol):
    """The acting half of an ``Agent``. With no generator it acts greedily."""

    def initial_state(self, num_envs: int) -> Tensor: ...

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision: ...

    def actor(self, steps: int, state: Tensor, generator: torch.Generator | None) -> Actor: ...
