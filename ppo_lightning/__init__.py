"""PPO and GAE as modular PyTorch Lightning components."""

from ppo_lightning.advantages import GAE, TD0, AdvantageEstimator, MonteCarlo, NStep
from ppo_lightning.agents import CNN, ActorCritic, Agent, Encoder, Flatten, OneHot
from ppo_lightning.callbacks import run_folder
from ppo_lightning.module import PPO
from ppo_lightning.objectives import (
    AdaptiveKLLoss,
    ClipLoss,
    EntropyBonus,
    FixedKLLoss,
    Objective,
    UnclippedLoss,
    ValueLoss,
)
from ppo_lightning.rollouts.gym_rollouts import GymRollouts
from ppo_lightning.schedules import Constant, Cosine, Linear, Schedule
from ppo_lightning.transforms import ClipRewards, ScaleRewards, Transform
from ppo_lightning.workflows.policy import Policy, load_policy
from ppo_lightning.workflows.warm_start import warm_start

__all__ = [
    "CNN",
    "GAE",
    "PPO",
    "TD0",
    "ActorCritic",
    "AdaptiveKLLoss",
    "AdvantageEstimator",
    "Agent",
    "ClipLoss",
    "ClipRewards",
    "Constant",
    "Cosine",
    "Encoder",
    "EntropyBonus",
    "FixedKLLoss",
    "Flatten",
    "GymRollouts",
    "Linear",
    "MonteCarlo",
    "NStep",
    "Objective",
    "OneHot",
    "Policy",
    "ScaleRewards",
    "Schedule",
    "Transform",
    "UnclippedLoss",
    "ValueLoss",
    "load_policy",
    "run_folder",
    "warm_start",
]
