"""What ``PPO()`` learns with no setting at all, at three scales of reward.

python benchmarks/defaults.py
"""

import logging
from functools import partial

import torch
from gymnasium.wrappers import TransformReward
from lightning.pytorch import Trainer, seed_everything

from ppo_lightning import PPO, GymRollouts

SEEDS, STEPS = (0, 1, 2), 100_000
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def final_return(env_id: str, scale: float, seed: int) -> float:
    """In the task's own units."""
    seed_everything(seed, verbose=False)
    scaled = partial(TransformReward, func=lambda reward: scale * reward)
    model, data = PPO(), GymRollouts(env_id, wrappers=[scaled], total_steps=STEPS)
    Trainer(accelerator="cpu", enable_model_summary=False, **QUIET).fit(model, data)
    return model.metrics["episode/return"]


if __name__ == "__main__":
    torch.set_num_threads(1)
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    for env_id, scales in (("Pendulum-v1", [1]), ("CartPole-v1", [1e-3, 1, 1e3])):
        for scale in scales:
            returns = [round(final_return(env_id, scale, seed)) for seed in SEEDS]
            print(f"{env_id}, rewards times {scale:g}: {returns}", flush=True)
