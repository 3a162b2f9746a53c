from .acting import Decision
from .advantages import GAE, TD0, AdvantageEstimator, MonteCarlo, NStep
from .agents import CNN, ActorCritic, Agent, Encoder, Flatten, OneHot
from .agents.heads import Head
from .algorithms.on_policy import OnPolicy
from .algorithms.ppo import PPO
from .algorithms.trpo import TRPO
from .callbacks.evaluation import PeriodicEvaluation
from .callbacks.folder import run_folder
from .errors import PPOError, PPOWarning
from .interop.torchrl_agent import TorchRLAgent
from .language.agent import LanguageAgent
from .language.rewards import ClassifierReward, Reward
from .language.rollouts import TokenRollouts
from .language.transforms import NormalizeScores, ReferenceKL
from .objectives import (
    AdaptiveKLLoss,
    ClipLoss,
    EntropyBonus,
    FixedKLLoss,
    Objective,
    UnclippedLoss,
    ValueLoss,
)
from .rollouts.base import Rollouts
from .rollouts.environments import Ending, Environments
from .rollouts.gym_rollouts import GymRollouts
from .rollouts.making import EnvMaker
from .rollouts.tensor_env import TensorEnv
from .schedules import Constant, Cosine, Linear, Schedule
from .spaces import Entry, Spaces
from .transforms import ClipRewards, ScaleRewards, Transform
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
    "Decision",
    "Encoder",
    "Ending",
    "EntropyBonus",
    "Entry",
    "EnvMaker",
    "Environments",
    "FixedKLLoss",
    "Flatten",
    "GymRollouts",
    "Head",
    "LanguageAgent",
    "Linear",
    "MonteCarlo",
    "NStep",
    "NormalizeScores",
    "Objective",
    "OnPolicy",
    "OneHot",
    "PPOError",
    "PPOWarning",
    "PeriodicEvaluation",
    "Policy",
    "ReferenceKL",
    "Reward",
    "Rollouts",
    "ScaleRewards",
    "Schedule",
    "Spaces",
    "TensorEnv",
    "TokenRollouts",
    "TorchRLAgent",
    "Transform",
    "UnclippedLoss",
    "ValueLoss",
    "load_policy",
    "run_folder",
    "warm_start",
]
