"""Transforms: changes to a whole rollout, made before advantages are estimated."""

from ppo_lightning.transforms.base import Transform
from ppo_lightning.transforms.critic_replay import CriticReplay
from ppo_lightning.transforms.noise import HoldNoise
from ppo_lightning.transforms.reuse import ReuseRollouts
from ppo_lightning.transforms.rewards import ClipRewards, ScaleRewards

__all__ = ["ClipRewards", "CriticReplay", "HoldNoise", "ReuseRollouts", "ScaleRewards", "Transform"]
