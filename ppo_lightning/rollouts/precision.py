"""Mixed precision in a rollout: the agent acts in it, and simulators and rewards never see it."""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting, Actor, Decision
from ppo_lightning.spaces import Arrays


class Autocast(NamedTuple):
    """``torch.autocast``'s settings, as plain data that a compiled rollout can read."""

    device: str
    dtype: torch.dtype | None = None  #: None for full precision

    @classmethod
    def current(cls, device: str) -> "Autocast":
        enabled = torch.is_autocast_enabled(device)
        return cls(device, torch.get_autocast_dtype(device) if enabled else None)

    def entered(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.device, self.dtype, enabled=self.dtype is not None)


class AutocastAgent:
    """Acts just as the agent does, under autocast."""

    def __init__(self, agent: Acting, autocast: Autocast) -> None:
        self.agent, self.autocast = agent, autocast

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    def act(self, *arguments: Any, **named: Any) -> Decision:
        with self.autocast.entered():
            return self.agent.act(*arguments, **named)

    def actor(self, *arguments: Any, **named: Any) -> Actor:
        with self.autocast.entered():
            return AutocastActor(self.agent.actor(*arguments, **named), self.autocast)


class AutocastActor:
    def __init__(self, actor: Actor, autocast: Autocast) -> None:
        self.actor, self.autocast = actor, autocast

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        with self.autocast.entered():
            return self.actor(observation, mask, is_init)

    def finish(self) -> tuple[TensorDict, Tensor]:
        with self.autocast.entered():
            return self.actor.finish()
