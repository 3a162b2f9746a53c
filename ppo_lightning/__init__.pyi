from .advantages import GAE, TD0, AdvantageEstimator, MonteCarlo, NStep
from .agents import CNN, ActorCritic, Agent, Encoder, Flatten, OneHot
from .callbacks import run_folder
from .language.agent import LanguageAgent
from .language.rewards import ClassifierReward, Reward
from .language.rollouts import TokenRollouts
from .language.transforms import NormalizeScores, ReferenceKL
from .module import PPO
from .objectives import (
    AdaptiveKLLoss,
    ClipLoss,
    EntropyBonus,
    FixedKLLoss,
    Objective,
    UnclippedLoss,
    ValueLoss,
)
from .rollouts.gym_rollouts import GymRollouts
from .schedules import Constant, Cosine, Linear, Schedule
from .transforms import ClipRewards, ScaleRewards, Transform
from .trpo import TRPO
from .workflows.policy import Policy, load_policy
from .workflows.warm_start import warm_start

__all__ = [
    "CNN",
    "GAE",
    "PPO",
    "TD0",
    "TRPO",
    "ActorCritic",
    "AdaptiveKLLoss",
    "AdvantageEstimator",
    "Agent",
    "ClassifierReward",
    "ClipLoss",
    "ClipRewards",
    "Constant",
    "Cosine",
    "Encoder",
    "EntropyBonus",
    "FixedKLLoss",
    "Flatten",
    "GymRollouts",
    "LanguageAgent",
    "Linear",
    "MonteCarlo",
    "NStep",
    "NormalizeScores",
    "Objective",
    "OneHot",
    "Policy",
    "ReferenceKL",
    "Reward",
    "ScaleRewards",
    "Schedule",
    "TokenRollouts",
    "Transform",
    "UnclippedLoss",
    "ValueLoss",
    "load_policy",
    "run_folder",
    "warm_start",
]
