from .acting import Decision
from .advantages import (
    GAE,
    TD0,
    AdvantageEstimator,
    GroupBaseline,
    LengthAdaptiveGAE,
    MonteCarlo,
    NStep,
    TurnGAE,
)
from .agents import (
    CNN,
    ActorCritic,
    Agent,
    Damped,
    DampedActorCritic,
    Encoder,
    Flatten,
    Items,
    MessagePassing,
    OneHot,
    SetAttention,
)
from .agents.continuous_heads import Gaussian
from .agents.heads import Context, Head
from .agents.memory import Attention, Memory
from .agents.teams import Teams
from .agents.value_heads import NormalizedValue, ValueHead
from .algorithms.on_policy import OnPolicy
from .algorithms.ppo import PPO
from .algorithms.trpo import TRPO
from .callbacks.evaluation import PeriodicEvaluation
from .callbacks.folder import run_folder
from .checking.experiments import check
from .cli.from_config import from_config
from .component import Component
from .errors import PPOError, PPOWarning
from .games.rollouts import PettingZooRollouts
from .games.self_play import Opponent, SelfPlay
from .imitation import Cloning, Distillation, ReferencePolicy
from .interop.torchrl_agent import TorchRLAgent
from .language.agent import LanguageAgent
from .language.dialogue_rollouts import DialogueRollouts
from .language.rewards import ClassifierReward, FunctionReward, Reward
from .language.rollouts import TokenRollouts
from .language.transforms import LengthPenalty, NormalizeScores, ReferenceKL
from .language.weighted_rewards import WeightedRewards
from .objectives import (
    AdaptiveKLLoss,
    CISPOLoss,
    ClipLoss,
    EntropyBonus,
    FixedKLLoss,
    LikelihoodLoss,
    Objective,
    ReferenceKLLoss,
    SequenceClipLoss,
    UnclippedLoss,
    ValueLoss,
)
from .rollouts.base import Rollouts
from .rollouts.environments import Ending, Environments
from .rollouts.gym_rollouts import GymRollouts
from .rollouts.making import EnvMaker
from .rollouts.remote.rollouts import RayRollouts
from .rollouts.tensor_env import TensorEnv
from .schedules import Constant, Cosine, Exponential, KLTarget, Linear, Schedule, TorchSchedule
from .spaces import Entry, Pick, Spaces
from .streams import RND, Constraint, Stream
from .transforms import ClipRewards, CriticReplay, HoldNoise, ReuseRollouts, ScaleRewards, Transform
from .updates import CombinedOptimizer, Learner
from .updates.fsdp2 import FSDP2Strategy
from .workflows.policy import Policy, load_policy
from .workflows.warm_start import warm_start

__all__ = [
    "CNN",
    "GAE",
    "PPO",
    "RND",
    "TD0",
    "TRPO",
    "ActorCritic",
    "AdaptiveKLLoss",
    "AdvantageEstimator",
    "Agent",
    "Attention",
    "CISPOLoss",
    "ClassifierReward",
    "ClipLoss",
    "ClipRewards",
    "Cloning",
    "CombinedOptimizer",
    "Component",
    "Constant",
    "Constraint",
    "Context",
    "Cosine",
    "CriticReplay",
    "Damped",
    "DampedActorCritic",
    "Decision",
    "DialogueRollouts",
    "Distillation",
    "Encoder",
    "Ending",
    "EntropyBonus",
    "Entry",
    "EnvMaker",
    "Environments",
    "Exponential",
    "FSDP2Strategy",
    "FixedKLLoss",
    "Flatten",
    "FunctionReward",
    "Gaussian",
    "GroupBaseline",
    "GymRollouts",
    "Head",
    "HoldNoise",
    "Items",
    "KLTarget",
    "LanguageAgent",
    "Learner",
    "LengthAdaptiveGAE",
    "LengthPenalty",
    "LikelihoodLoss",
    "Linear",
    "Memory",
    "MessagePassing",
    "MonteCarlo",
    "NStep",
    "NormalizeScores",
    "NormalizedValue",
    "Objective",
    "OnPolicy",
    "OneHot",
    "Opponent",
    "PPOError",
    "PPOWarning",
    "PeriodicEvaluation",
    "PettingZooRollouts",
    "Pick",
    "Policy",
    "RayRollouts",
    "ReferenceKL",
    "ReferenceKLLoss",
    "ReferencePolicy",
    "ReuseRollouts",
    "Reward",
    "Rollouts",
    "ScaleRewards",
    "Schedule",
    "SelfPlay",
    "SequenceClipLoss",
    "SetAttention",
    "Spaces",
    "Stream",
    "Teams",
    "TensorEnv",
    "TokenRollouts",
    "TorchRLAgent",
    "TorchSchedule",
    "Transform",
    "TurnGAE",
    "UnclippedLoss",
    "ValueHead",
    "ValueLoss",
    "WeightedRewards",
    "check",
    "from_config",
    "load_policy",
    "run_folder",
    "warm_start",
]
