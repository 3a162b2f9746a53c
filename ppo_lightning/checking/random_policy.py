"""A policy whose actions depend on nothing, which makes each step a randomised experiment."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.acting import Decision
from ppo_lightning.agents.continuous_heads import WIDEST
from ppo_lightning.spaces import Arrays, Entry, Spaces


class RandomPolicy:
    """Any allowed choice alike, and any number within bounds.

    It draws from a generator of its own, so that one seed of the simulator can meet other actions.
    The batch's ``action`` holds all entries' numbers side by side.
    """

    def __init__(self, spaces: Spaces) -> None:
        self.entries = spaces.action
        self.ranges = [_range(entry) for entry in self.entries]
        self.seed(0)

    def seed(self, seed: int) -> None:
        # The plain seed would give the very numbers that a Gymnasium environment draws.
        self.generator = np.random.default_rng([seed, *b"actions"])

    def draw(self, rows: int, mask: np.ndarray | None) -> Arrays:
        actions, first_flag = {}, 0
        for entry, (low, span) in zip(self.entries, self.ranges, strict=True):
            if entry.categorical and mask is not None:
                last_flag = first_flag + sum(entry.choices)
                values = low + self._allowed(entry, mask[:, first_flag:last_flag])
                first_flag = last_flag
            else:
                values = low + span * self.generator.random((rows, entry.size))
            if entry.dtype.kind != "f":
                values = np.floor(values).astype(np.int64)
            actions[entry.name] = values.reshape(rows, *entry.shape)
        return actions

    def _allowed(self, entry: Entry, flags: np.ndarray) -> np.ndarray:
        luck = (1 + self.generator.random(flags.shape)) * flags
        parts = np.split(luck, np.cumsum(entry.choices)[:-1], axis=1)
        return np.stack([part.argmax(1) for part in parts], 1)

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, 0)

    def act(self, observation: Any, mask: Tensor | None, state: Tensor, generator: Any) -> Decision:
        actions = self.draw(len(state), None if mask is None else mask.numpy())
        tensors = {name: torch.tensor(values) for name, values in actions.items()}
        return Decision(tensors, {"action": torch.from_numpy(_side_by_side(actions))}, state)

    def actor(self, steps: int, state: Tensor, generator: Any) -> "RandomActor":
        return RandomActor(self, state)


class RandomActor:
    """Acts in NumPy, so that the measured rate is mostly the simulator's."""

    def __init__(self, policy: RandomPolicy, state: Tensor) -> None:
        self.policy, self.state = policy, state
        self.taken: list[np.ndarray] = []

    def __call__(self, observation: Arrays, mask: np.ndarray | None, is_init: np.ndarray) -> Arrays:
        actions = self.policy.draw(len(is_init), mask)
        self.taken.append(_side_by_side(actions))
        return actions

    def finish(self) -> tuple[TensorDict, Tensor]:
        action = torch.from_numpy(np.stack(self.taken, 1))
        return TensorDict({"action": action}, action.shape[:2]), self.state


def actions_of(spaces: Spaces, batch: TensorDict) -> dict[str, Tensor]:
    """Each entry's ``[B, T, size]`` part of what this policy recorded."""
    parts = batch["action"].split([entry.size for entry in spaces.action], -1)
    return {entry.name: part for entry, part in zip(spaces.action, parts, strict=True)}


def _side_by_side(actions: Mapping[str, np.ndarray]) -> np.ndarray:
    flat = [values.reshape(len(values), -1) for values in actions.values()]
    return np.concatenate(flat, 1, dtype=np.float32)


def _range(entry: Entry) -> tuple[np.ndarray, np.ndarray]:
    """Each number's lowest value and span. An open side ends where an untrained policy's does."""
    low, high = entry.low.ravel().astype(float), entry.high.ravel().astype(float)
    if not entry.categorical:
        low = np.where(low > -WIDEST, low, np.minimum(high - 2, -1))
        high = np.where(high < WIDEST, high, np.maximum(low + 2, 1))
    return low, high - low + (entry.dtype.kind != "f")
