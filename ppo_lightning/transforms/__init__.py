"""Transforms: changes to a whole rollout, made before advantages are estimated."""

from ppo_lightning.transforms.base import Transform
from ppo_lightning.transforms.reuse import ReuseRollouts
from ppo_lightning.transforms.rewards import ClipRewards, ScaleRewards

__all__ = ["ClipRewards", "ReuseRollouts", "ScaleRewards", "Transform"]
