"""Passing values between an agent's actor and a back end, in the form that each takes."""

from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Acting, Actor
from ppo_lightning.spaces import Arrays, Spaces
from ppo_lightning.spaces.tensors import Tensors, along_time, choose, each


class ArrayActor:
    """Gives actions the types of their spaces."""

    def __init__(self, actor: Actor, spaces: Spaces) -> None:
        self.actor, self.finish = actor, actor.finish
        self.dtypes = [(entry.name, entry.dtype) for entry in spaces.action]

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        actions = self.actor(observation, mask, is_init)
        for name, dtype in self.dtypes:
            actions[name] = actions[name].astype(dtype, copy=False)
        return actions


class HostActor:
    """For tensors on the CPU. Arrays share their memory, and an agent may act faster on those."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.finish = actor, actor.finish

    def __call__(self, observation: Tensors, mask: Tensor | None, is_init: Tensor) -> Tensors:
        seen = {name: values.numpy() for name, values in observation.items()}
        actions = self.actor(seen, None if mask is None else mask.numpy(), is_init.numpy())
        return {name: torch.from_numpy(values) for name, values in actions.items()}


class DeviceActor:
    """For tensors anywhere. It steps the agent's ``act``, and reads no value back."""

    def __init__(self, agent: Acting, state: Tensor, generator: torch.Generator | None) -> None:
        self.agent, self.state, self.generator = agent, state, generator
        self.initial_state = agent.initial_state(len(state))
        self.records: list[dict[str, Any]] = []

    def __call__(self, observation: Tensors, mask: Tensor | None, is_init: Tensor) -> Tensors:
        device = self.state.device
        if self.state.numel():
            self.state = choose(is_init.to(device), self.initial_state, self.state)
        seen = each(lambda values: values.to(device), observation)
        allowed = None if mask is None else mask.to(device)
        actions, record, self.state = self.agent.act(seen, allowed, self.state, self.generator)
        self.records.append(record)
        # A copy, since a simulator may scale its actions in place.
        return {name: values.to(is_init.device, copy=True) for name, values in actions.items()}

    def finish(self) -> tuple[TensorDict, Tensor]:
        shape = [len(self.state), len(self.records)]
        return TensorDict(along_time(self.records), shape), self.state
