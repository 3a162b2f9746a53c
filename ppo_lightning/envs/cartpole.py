"""Balancing a pole on a cart (Barto, Sutton and Anderson, 1983), as in ``CartPole-v1``."""

import math

import torch
from gymnasium.spaces import Box, Discrete
from torch import Tensor

from ppo_lightning.rollouts.tensor_env import State, TensorEnv


class CartPole(TensorEnv):
    """Push the cart left or right. Each step earns 1, until the pole or the cart is too far out."""

    observation_space, action_space = Box(-math.inf, math.inf, (4,)), Discrete(2)
    max_episode_steps = 500
    gravity, cart_mass, pole_mass, half_length = 9.8, 1.0, 0.1, 0.5
    force, seconds = 10.0, 0.02
    farthest, steepest = 2.4, math.radians(12)

    def reset(self, num_envs: int) -> State:
        start = 0.1 * torch.rand(4, num_envs, device=self.device) - 0.05
        return {"place": start[0], "speed": start[1], "angle": start[2], "spin": start[3]}

    def observe(self, state: State) -> Tensor:
        return torch.stack([state["place"], state["speed"], state["angle"], state["spin"]], -1)

    def step(self, state: State, action: Tensor) -> tuple[State, Tensor, Tensor]:
        sin, cos = state["angle"].sin(), state["angle"].cos()
        mass = self.cart_mass + self.pole_mass
        lever = self.pole_mass * self.half_length / mass
        push = (2 * action - 1) * self.force / mass + lever * state["spin"].square() * sin
        inertia = 4 / 3 * self.half_length - lever * cos.square()
        turning = (self.gravity * sin - cos * push) / inertia
        after = {
            "place": state["place"] + self.seconds * state["speed"],
            "speed": state["speed"] + self.seconds * (push - lever * turning * cos),
            "angle": state["angle"] + self.seconds * state["spin"],
            "spin": state["spin"] + self.seconds * turning,
        }
        fallen = (after["place"].abs() > self.farthest) | (after["angle"].abs() > self.steepest)
        return after, torch.ones_like(sin), fallen
