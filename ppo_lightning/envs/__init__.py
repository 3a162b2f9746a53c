"""Classic control tasks as ``TensorEnv``s, with Gymnasium's dynamics."""

from ppo_lightning.envs.cartpole import CartPole
from ppo_lightning.envs.pendulum import Pendulum

__all__ = ["CartPole", "Pendulum"]
