"""Learning from others: recorded episodes, or a saved policy."""

from ppo_lightning.imitation.cloning import Cloning
from ppo_lightning.imitation.distillation import Distillation
from ppo_lightning.imitation.reference import ReferencePolicy

__all__ = ["Cloning", "Distillation", "ReferencePolicy"]
