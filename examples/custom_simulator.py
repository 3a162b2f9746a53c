"""A back end that steps all its copies in one NumPy call: points that should go to 0.

ppo-lightning fit --data.backend=custom_simulator.Points
"""

import numpy as np
from gymnasium.spaces import Box
from lightning.pytorch import Trainer

from ppo_lightning import PPO, Ending, Environments, GymRollouts, Spaces

LENGTH = 20


class Points(Environments):
    @classmethod
    def read_spaces(cls, make, drop, use_masks):
        return Spaces.from_gymnasium(Box(-3, 3, (1,)), Box(-1, 1, (1,)))

    def reset(self, seed):
        self.random = np.random.default_rng(seed)
        self.start_episodes()

    def start_episodes(self):
        self.observation["observation"][:] = self.random.uniform(-1, 1, (self.num_envs, 1))
        self.steps = 0

    def step(self, actions):
        places = self.observation["observation"]
        places += 0.1 * actions["action"]
        self.reward[:] = -np.abs(places[:, 0])
        self.steps += 1
        if self.steps < LENGTH:
            return []
        endings = [
            Ending(row, False, {"observation": places[row].copy()}) for row in range(self.num_envs)
        ]
        self.start_episodes()
        return endings

    def close(self):
        pass


if __name__ == "__main__":
    model = PPO()
    data = GymRollouts(backend=Points, num_envs=32, rollout_steps=LENGTH, total_steps=6_000)
    trainer = Trainer(devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.test(model, data)
