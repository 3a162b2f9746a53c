"""Agents: everything that runs a network."""

from ppo_lightning.agents.actor_critic import ActorCritic
from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.damped import DampedActorCritic
from ppo_lightning.agents.encoders import CNN, Damped, Encoder, Flatten, OneHot
from ppo_lightning.agents.items import Items
from ppo_lightning.agents.set_encoders import MessagePassing, SetAttention

__all__ = [
    "CNN",
    "ActorCritic",
    "Agent",
    "Damped",
    "DampedActorCritic",
    "Encoder",
    "Flatten",
    "Items",
    "MessagePassing",
    "OneHot",
    "SetAttention",
]
