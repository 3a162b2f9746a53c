"""Your own environment, with action masks. From this folder it also trains by id:

ppo-lightning fit --data.env_id=masked_environment:Knapsack-v0 --data.info_keys=[filled]
"""

from typing import Any

import gymnasium as gym
import numpy as np
from lightning.pytorch import Trainer

from ppo_lightning import PPO, GymRollouts

ITEMS = 8


class Knapsack(gym.Env):
    """Pack items for their value. Those that are packed or too heavy are masked."""

    observation_space = gym.spaces.Dict(
        weights=gym.spaces.Box(0, 1, (ITEMS,)),
        values=gym.spaces.Box(0, 1, (ITEMS,)),
        room=gym.spaces.Box(0, 1, ()),
    )
    action_space = gym.spaces.Discrete(ITEMS)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.weights, self.values = self.np_random.uniform(0.1, 0.6, (2, ITEMS)).astype(np.float32)
        self.room = np.float32(1)
        return self.observe()

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        reward = float(self.values[action])
        self.room -= self.weights[action]
        self.values[action] = 0
        observation, info = self.observe()
        return observation, reward, not info["action_mask"].any(), False, info

    def observe(self) -> tuple[Any, dict]:
        observation = {
            "weights": self.weights.copy(),
            "values": self.values.copy(),
            "room": np.array(self.room),
        }
        allowed = (self.values > 0) & (self.weights <= self.room)
        return observation, {"action_mask": allowed, "filled": 1 - self.room}


gym.register("Knapsack-v0", entry_point=Knapsack)

if __name__ == "__main__":
    model = PPO()
    Trainer(devices=1).fit(model, GymRollouts(Knapsack, total_steps=5_000, info_keys=["filled"]))
    print(
        f"return {model.metrics['episode/return']:.2f}, filled {model.metrics['info/filled']:.2f}"
    )
