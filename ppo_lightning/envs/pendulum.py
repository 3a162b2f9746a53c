"""Swinging a pendulum up with a weak motor, as in ``Pendulum-v1``."""

import math

import numpy as np
import torch
from gymnasium.spaces import Box
from torch import Tensor

from ppo_lightning.rollouts.tensor_env import State, TensorEnv


class Pendulum(TensorEnv):
    """Each step costs the squared angle from upright, and a little for speed and torque."""

    observation_space = Box(np.array([-1, -1, -8], np.float32), np.array([1, 1, 8], np.float32))
    action_space = Box(-2, 2, (1,))
    max_episode_steps = 200
    gravity, mass, length = 10.0, 1.0, 1.0
    fastest, seconds = 8.0, 0.05

    def reset(self, num_envs: int) -> State:
        start = 2 * torch.rand(2, num_envs, device=self.device) - 1
        return {"angle": math.pi * start[0], "spin": start[1]}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["angle"].cos(), state["angle"].sin(), state["spin"]], -1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        angle, spin, torque = state["angle"], state["spin"], action[:, 0]
        tilt = (angle + math.pi) % math.tau - math.pi
        cost = tilt.square() + 0.1 * spin.square() + 0.001 * torque.square()
        falling = 1.5 * self.gravity / self.length * angle.sin()
        driven = 3 * torque / (self.mass * self.length**2)
        spin = (spin + self.seconds * (falling + driven)).clamp(-self.fastest, self.fastest)
        after = {"angle": angle + self.seconds * spin, "spin": spin}
        return after, -cost, torch.zeros_like(cost, dtype=torch.bool)
