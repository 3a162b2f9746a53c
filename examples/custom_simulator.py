"""A simulator that steps all its copies in one NumPy call: points that should go to 0."""

import numpy as np
from gymnasium.spaces import Box
from lightning.pytorch import Trainer

from ppo_lightning import PPO, Environments, Rollouts, Spaces
from ppo_lightning.rollouts.collector import ArrayCollector
from ppo_lightning.rollouts.environments import Ending

LENGTH = 20


class Points(Environments):
    def reset(self, seed):
        self.random = np.random.default_rng(seed)
        self.start_episodes()

    def start_episodes(self):
        self.observation["observation"][:] = self.random.uniform(-1, 1, (self.num_envs, 1))
        self.steps, self.returns = 0, np.zeros(self.num_envs)

    def step(self, actions):
        places = self.observation["observation"]
        places += 0.1 * actions["action"]
        self.reward[:] = -np.abs(places[:, 0])
        self.steps, self.returns = self.steps + 1, self.returns + self.reward
        if self.steps < LENGTH:
            return []
        endings = [
            Ending(row, False, {"observation": places[row].copy()}, (self.returns[row], LENGTH))
            for row in range(self.num_envs)
        ]
        self.start_episodes()
        return endings

    def close(self):
        pass


class PointRollouts(Rollouts):
    def read_spaces(self):
        return Spaces.from_gymnasium(Box(-3, 3, (1,)), Box(-1, 1, (1,)))

    def make_collector(self, agent):
        return ArrayCollector(Points(self.spaces, self.num_envs, []), agent, self.rollout_steps)

    def evaluate(self, agent, episodes, seed, sample=False):
        playing = ArrayCollector(Points(self.spaces, episodes, []), agent, LENGTH, not sample)
        playing.set_seed(seed)
        return next(iter(playing))["episode_return"][:, -1].tolist()


if __name__ == "__main__":
    model, data = PPO(), PointRollouts(num_envs=32, rollout_steps=LENGTH, total_steps=6_000)
    trainer = Trainer(devices=1, logger=False, enable_checkpointing=False)
    trainer.fit(model, data)
    trainer.test(model, data)
