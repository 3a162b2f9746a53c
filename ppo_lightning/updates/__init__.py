"""Updates: the optimiser steps on one rollout, in eager and compiled forms."""

from ppo_lightning.updates.choosing import choose_update
from ppo_lightning.updates.eager import Update
from ppo_lightning.updates.losses import Losses

__all__ = ["Losses", "Update", "choose_update"]
