"""The travelling salesman's problem: a set to observe, and a ``Pick`` to act with."""

from typing import Any

import gymnasium as gym
import numpy as np

from ppo_lightning.errors import require_range
from ppo_lightning.spaces import Pick

Step = tuple[np.ndarray, float, bool, bool, dict[str, Any]]


class Tour(gym.Env[np.ndarray, np.int64]):
    """Visit random cities in the unit square, and come home. The return is minus the tour's length.

    An item is a city that is still to be visited: its offset and distance from here, and from home.

    Args:
        cities: How many there are, home included.
    """

    def __init__(self, cities: int = 10) -> None:
        require_range("cities", cities, 3)
        self.cities = cities
        city = gym.spaces.Box(-2, 2, (6,))
        self.observation_space: Any = gym.spaces.Sequence(city, stack=True)
        self.action_space = Pick()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.places = self.np_random.random((self.cities, 2))
        offsets = self.places[None] - self.places[:, None]
        #: From each city to each: the offset, and the distance.
        self.ways = np.dstack([offsets, np.linalg.norm(offsets, axis=2)]).astype(np.float32)
        self.here, self.left = 0, list(range(1, self.cities))
        return self._observe(), {}

    def step(self, action: np.int64) -> Step:
        length = self._go(self.left.pop(action))
        if len(self.left) == 1:  # no choice remains
            length += self._go(self.left.pop()) + self._go(0)
        return self._observe(), -length, not self.left, False, {}

    def _go(self, city: int) -> float:
        length, self.here = float(self.ways[self.here, city, 2]), city
        return length

    def _observe(self) -> np.ndarray:
        return np.concatenate([self.ways[self.here], self.ways[0]], 1)[self.left]
