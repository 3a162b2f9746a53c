"""Noticing that an evaluation played one episode over and over."""

import zlib
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting, Actor
from ppo_lightning.spaces import Arrays


class Watched:
    """Acts just as the agent does, and keeps a checksum of what it saw and did in each episode."""

    def __init__(self, agent: Acting) -> None:
        self.agent = agent
        self.running: dict[int, int] = {}
        self.finished: list[int] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    @property
    def played_one_episode(self) -> bool:
        return len(self.finished) > 1 and len(set(self.finished)) == 1

    def actor(self, *arguments: Any) -> Actor:
        actor = self.agent.actor(*arguments)
        return actor if len(set(self.finished)) > 1 else WatchedActor(actor, self)

    def note(self, arrays: list[np.ndarray], is_init: np.ndarray) -> None:
        for row, starts in enumerate(is_init):
            if starts and row in self.running:
                self.finished.append(self.running.pop(row))
            step = b"".join(values[row].tobytes() for values in arrays)
            self.running[row] = zlib.crc32(step, self.running.get(row, 0))


class WatchedActor:
    def __init__(self, actor: Actor, watched: Watched) -> None:
        self.actor, self.watched = actor, watched

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        actions = self.actor(observation, mask, is_init)
        self.watched.note([*observation.values(), *actions.values()], is_init)
        return actions

    def finish(self) -> tuple[TensorDict, Tensor]:
        return self.actor.finish()
