"""The settings that every contestant runs. Networks are separate 2x64 tanh MLPs, but for Pong."""

from typing import NamedTuple


class Workload(NamedTuple):
    env_id: str
    num_envs: int
    rollout_steps: int
    epochs: int
    minibatch_size: int
    rollouts: int  #: measured, after the warm-up

    @property
    def steps(self) -> int:
        return self.num_envs * self.rollout_steps


WARMUP_ROLLOUTS = 2
WORKLOADS = {
    "cartpole": Workload("CartPole-v1", 8, 128, 4, 256, 30),
    "paper": Workload("HalfCheetah-v5", 1, 2048, 10, 64, 4),
    "wide": Workload("HalfCheetah-v5", 64, 64, 4, 1024, 10),
    "tensor": Workload("ppo_lightning.envs.CartPole", 8, 128, 4, 256, 30),
    "tensor_wide": Workload("ppo_lightning.envs.CartPole", 512, 32, 4, 2048, 12),
    "wide-long": Workload("HalfCheetah-v5", 64, 64, 4, 1024, 60),
    "cartpole-10x-envs": Workload("CartPole-v1", 80, 128, 4, 256, 12),
    "cartpole-10x-rollout": Workload("CartPole-v1", 8, 1280, 4, 256, 12),
    "pong": Workload("ALE/Pong-v5", 8, 128, 3, 256, 3),
}
