"""Random network distillation (Burda et al., arXiv 1810.12894), on MiniGrid.

``RND`` is the method. This only gives it the grid without the mission's text.
"""

import gymnasium as gym
import numpy as np


class GridOnly(gym.ObservationWrapper):
    """Each cell's object and its state, as flags."""

    OBJECTS, STATES = np.eye(11, dtype=np.float32), np.eye(3, dtype=np.float32)

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        width, height, _ = env.observation_space["image"].shape
        self.observation_space = gym.spaces.Box(0, 1, (width * height * 14,))

    def observation(self, observation):
        grid = observation["image"]
        return np.concatenate([self.OBJECTS[grid[..., 0]], self.STATES[grid[..., 2]]], -1).ravel()
