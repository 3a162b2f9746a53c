"""Streams: rewards beside the environment's own, each with an estimator and a value of its own."""

from ppo_lightning.streams.constraint import Constraint
from ppo_lightning.streams.rnd import RND
from ppo_lightning.streams.stream import Stream

__all__ = ["RND", "Constraint", "Stream"]
