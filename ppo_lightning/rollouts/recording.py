"""Keeping each action as the environment took it, whichever way the agent is asked."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting, Actor, Decision
from ppo_lightning.batch import pack
from ppo_lightning.spaces import Arrays

SENT = "sent"


def without_values(records: TensorDict) -> TensorDict:
    """What an agent recorded as it acted, less the ``old_value`` of its critic, or of a team's."""
    keys = (key if isinstance(key, tuple) else (key,) for key in records.keys(True, True))
    return records.exclude(*(key for key in keys if key[-1] == "old_value"))


class Recording:
    """Acts just as the agent does, and adds ``sent`` to the rollout."""

    def __init__(self, agent: Acting) -> None:
        self.agent = agent

    def __getattr__(self, name: str) -> Any:
        return getattr(self.agent, name)

    def act(self, *arguments: Any) -> Decision:
        action, record, state = self.agent.act(*arguments)
        sent = {name: values.clone() for name, values in action.items()}
        return Decision(action, record | {SENT: pack(sent, "action", state.shape[:1])}, state)

    def actor(self, *arguments: Any) -> Actor:
        return RecordingActor(self.agent.actor(*arguments))


class RecordingActor:
    def __init__(self, actor: Actor) -> None:
        self.actor = actor
        self.sent: list[Arrays] = []

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        actions = self.actor(observation, mask, is_init)
        self.sent.append({name: np.array(values) for name, values in actions.items()})
        return actions

    def finish(self) -> tuple[TensorDict, Tensor]:
        records, state = self.actor.finish()
        sent = {
            name: torch.from_numpy(np.stack([step[name] for step in self.sent], 1))
            for name in self.sent[0]
        }
        return records.set(SENT, pack(sent, "action", records.batch_size)), state
