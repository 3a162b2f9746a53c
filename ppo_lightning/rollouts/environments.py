"""The interface between the collector and a group of simulators."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ppo_lightning.spaces import Arrays, Spaces


class Ending(NamedTuple):
    """An episode that ended on this step. Its environment has been reset already."""

    env: int
    terminated: bool
    observation: Arrays  #: the final observation
    #: Raw return and length. None if the game goes on, as after a lost life in Atari.
    score: tuple[float, int] | None


class Environments(ABC):
    """Steps ``num_envs`` simulators, resetting each on the step that ends its episode.

    Its arrays describe the latest step, and the next one overwrites them.

    Attributes:
        observation: For each entry's name, ``[num_envs, *shape]``.
        mask: The allowed actions, ``[num_envs, mask_size]``, or None without masks.
        reward: ``[num_envs]``.
    """

    def __init__(self, spaces: Spaces, num_envs: int, info_keys: Sequence[str]) -> None:
        self.spaces = spaces
        self.num_envs = num_envs
        self.info_keys = list(info_keys)
        self.observation = {
            entry.name: np.zeros((num_envs, *entry.shape), entry.stored_dtype)
            for entry in spaces.observation
        }
        self.mask = np.ones((num_envs, spaces.mask_size), bool) if spaces.mask_source else None
        self.reward = np.zeros(num_envs, np.float32)
        #: For each environment, those of ``info_keys`` that the step reported.
        self.info: list[dict[str, Any]] = [{} for _ in range(num_envs)]

    @abstractmethod
    def reset(self, seed: int) -> None:
        """Start new episodes; environment ``i`` is seeded with ``seed + i``."""

    @abstractmethod
    def step(self, actions: Arrays) -> list[Ending]:
        """Take a row of actions in each, fill the arrays, and return the episodes that ended."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the simulators."""

    def snapshot(self) -> Any:
        """Bytes, or lists and dicts of them, from which ``restore`` continues exactly."""
        raise CannotSnapshot(f"{type(self).__name__} has no snapshot")

    def restore(self, snapshot: Any) -> None:
        """Continue from a snapshot, and fill the arrays as they were then."""
        raise CannotSnapshot(f"{type(self).__name__} has no snapshot")


class CannotSnapshot(Exception):
    """The simulators' state cannot be saved or restored; the message says why."""


class PartlyRestored(CannotSnapshot):
    """The simulators go on from a snapshot that is known not to hold all of their state."""
