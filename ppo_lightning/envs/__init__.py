"""Classic control tasks as ``TensorEnv``s, and two Gymnasium tasks of any size."""

from ppo_lightning.envs.cartpole import CartPole
from ppo_lightning.envs.job_shop import JobShop
from ppo_lightning.envs.pendulum import Pendulum
from ppo_lightning.envs.tour import Tour

__all__ = ["CartPole", "JobShop", "Pendulum", "Tour"]
