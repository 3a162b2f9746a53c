"""PPO-Lagrangian (Ray, Achiam and Amodei, 2019), on a speed limit for MuJoCo's runners.

``Constraint`` is the method; a task only has to report its cost.
"""

import gymnasium as gym


class SpeedLimit(gym.Wrapper):
    """A step costs 1 if it is faster than the limit."""

    def __init__(self, env: gym.Env, limit: float = 3.2096) -> None:
        super().__init__(env)
        self.limit = limit

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"cost": float(info["x_velocity"] > self.limit)}
