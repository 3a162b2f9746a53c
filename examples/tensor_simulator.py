"""A simulator in tensors: points that should go to 0.

ppo-lightning fit --data.backend=tensor --data.env_id=tensor_simulator.Homing
"""

from math import inf

import torch
from gymnasium.spaces import Box
from lightning.pytorch import Trainer

from ppo_lightning import PPO, GymRollouts, TensorEnv
from ppo_lightning.testing import check_tensor_env


class Homing(TensorEnv):
    observation_space, action_space = Box(-inf, inf, (1,)), Box(-1, 1, (1,))
    max_episode_steps = 50

    def reset(self, num_envs):
        return {"place": torch.randn(num_envs, 1, device=self.device)}

    def observe(self, state):
        return state["place"]

    def step(self, state, action):
        place = state["place"] + 0.1 * action
        distance = place.abs().sum(-1)
        return {"place": place}, -distance, distance > 5


if __name__ == "__main__":
    check_tensor_env(Homing())
    model, data = PPO(), GymRollouts(Homing, num_envs=64, rollout_steps=16, total_steps=5_000)
    Trainer(devices=1, logger=False, enable_checkpointing=False).fit(model, data)
