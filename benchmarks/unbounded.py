"""A wrapper for additions.yaml."""

import gymnasium as gym
import numpy as np


class UnboundedActions(gym.Wrapper):
    """Hides the bounds of the actions, so that the policy sends them unclipped.

    MuJoCo still limits the torque, but its tasks charge for the action as it was sent.
    """

    def __init__(self, env: gym.Env) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, env.action_space.shape)
