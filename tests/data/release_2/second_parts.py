"""A user's own code, as written against the second release. Stored runs name it: do not edit."""

import gymnasium as gym
from gymnasium.spaces import Box

from ppo_lightning import Transform


class Toll(gym.Env):
    """Pushing pays, and costs."""

    observation_space = Box(-1, 1, (2,))
    action_space = Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.np_random.uniform(-1, 1, 2).astype("f"), {}

    def step(self, action):
        push, ended = float(action[0]), self.np_random.random() < 0.2
        return self.reset()[0], push, ended, False, {"cost": abs(push)}


gym.register("StoredToll-v0", entry_point=Toll)


class Fading(Transform):
    """That release did not save a plain attribute."""

    def __init__(self, rate: float = 0.5):
        super().__init__()
        self.rate, self.bonus = rate, 1.0

    def forward(self, batch, gamma):
        self.bonus *= self.rate
        return batch.set("reward", batch["reward"] + self.bonus)


def goodness(prompt, response):
    return response.split().count("good") / 4
