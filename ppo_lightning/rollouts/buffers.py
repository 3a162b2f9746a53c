"""Rollout buffers: each stores a back end's steps as they come, and gives ``[B, T]`` tensors."""

from collections.abc import Container
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.environments import BatchedEnvironments, Ending, Environments
from ppo_lightning.spaces import MASK, Arrays
from ppo_lightning.spaces.ragged import from_numpy
from ppo_lightning.spaces.tensors import Tensors, along_time, bare, each


class ArrayBuffer:
    """Writes into NumPy arrays, since a tensor operation costs more than a simple simulator's step.

    Args:
        is_init: The rows whose first step starts an episode.
    """

    def __init__(
        self, envs: Environments, steps: int, is_init: Tensor, signals: Container[str]
    ) -> None:
        self.envs, self.signals, self.shape = envs, signals, (envs.num_envs, steps)
        self.count = 0
        self.observation = {name: self._per_step(now) for name, now in envs.observation.items()}
        self.copies = [(self.observation[name], now) for name, now in envs.observation.items()]
        self.mask = None if envs.mask is None else self._per_step(envs.mask)
        self.reward = np.zeros(self.shape, np.float32)
        self.info: Arrays = {}
        self.is_init = np.zeros((steps + 1, envs.num_envs), bool)
        self.is_init[0] = is_init.numpy()
        self.endings: list[tuple[int, Ending]] = []

    def observe(self) -> np.ndarray:
        """Store what the agent is about to see, and tell in which rows an episode starts."""
        step = self.count
        for stored, now in self.copies:
            stored[:, step] = now
        if self.mask is not None:
            self.mask[:, step] = self.envs.mask
        return self.is_init[step]

    def add(self, endings: list[Ending]) -> None:
        step = self.count
        self.reward[:, step] = self.envs.reward
        if self.envs.info_keys:
            self._add_info()
        for ending in endings:
            self.is_init[step + 1, ending.env] = True
            self.endings.append((step, ending))
        self.count = step + 1

    def so_far(self) -> dict[str, Any]:
        """What came before a step that failed."""
        seen = {name: values[:, : self.count + 1] for name, values in self.observation.items()}
        return each(from_numpy, {"observation": bare(seen), "reward": self.reward})

    def stacked(self) -> dict[str, Any]:
        terminated, game_over = np.zeros((2, *self.shape), bool)
        score = np.full((*self.shape, 2), np.nan)
        for step, ending in self.endings:
            terminated[ending.env, step] = ending.terminated
            if ending.score is not None:
                game_over[ending.env, step], score[ending.env, step] = True, ending.score
        steps = {
            "observation": bare(self.observation),
            "next_observation": bare(self._next_observation()),
            "reward": self.reward,
            "is_init": self.is_init[:-1].T.copy(),
            "done": self.is_init[1:].T.copy(),
            "terminated": terminated,
            "game_over": game_over,
            "score": score,
            "info": self.info,
        }
        return each(from_numpy, steps if self.mask is None else steps | {MASK: self.mask})

    def _next_observation(self) -> Arrays:
        following = {}
        for entry in self.envs.spaces.observation:
            now = self.envs.observation[entry.name]
            values = following[entry.name] = self._per_step(now)
            # Images are kept only where a value is bootstrapped; untouched zeros take no memory.
            if not entry.is_image:
                values[:, :-1] = self.observation[entry.name][:, 1:]
            values[:, -1] = now
            for step, ending in self.endings:
                values[ending.env, step] = ending.observation[entry.name]
        return following

    def _add_info(self) -> None:
        for row, reported in enumerate(self.envs.info):
            for key, value in reported.items():
                at = row, self.count
                infos.write(self.info, key, value, key in self.signals, self.shape, at)

    def _per_step(self, now: np.ndarray) -> np.ndarray:
        return np.zeros((*self.shape, *now.shape[1:]), now.dtype)


class TensorBuffer:
    """Keeps the tensors that it is given, on their device, and stacks them at the end."""

    def __init__(self, envs: BatchedEnvironments, is_init: Tensor) -> None:
        self.envs = envs
        self.is_init = is_init.to(next(iter(envs.observation.values())).device)
        self.seen: list[dict[str, Any]] = []
        self.outcomes: list[dict[str, Any]] = []
        self.infos: list[Tensors] = []

    def observe(self) -> Tensor:
        seen = {"observation": bare(self.envs.observation), "is_init": self.is_init}
        self.seen.append(seen if self.envs.mask is None else seen | {MASK: self.envs.mask})
        return self.is_init

    def add(self, outcome: dict[str, Any]) -> None:
        self.infos.append(outcome.pop("info", {}))
        self.outcomes.append(outcome | {"next_observation": bare(outcome["next_observation"])})
        self.is_init = starts_after(outcome)

    def so_far(self) -> dict[str, Any]:
        """What came before a step that failed."""
        rewards = along_time([{"reward": step["reward"]} for step in self.outcomes] or [{}])
        return {"observation": along_time(self.seen)["observation"], **rewards}

    def stacked(self) -> dict[str, Any]:
        steps = along_time(self.seen) | along_time(self.outcomes)
        self.envs.check(steps)
        keys = dict.fromkeys(key for info in self.infos for key in info)
        return steps | {"info": {key: self._stacked_info(key) for key in keys}}

    def _stacked_info(self, key: str) -> Tensor:
        given = {at: info[key] for at, info in enumerate(self.infos) if key in info}
        if key in self.envs.signals:
            for values in given.values():
                infos.require_one_number(key, values.shape[1:])
            given = {at: values.flatten().float() for at, values in given.items()}
        if len({values.shape for values in given.values()}) > 1:
            raise infos.not_numbers(key)
        blank = infos.blank({key: next(iter(given.values()))}, self.envs.signals)[key]
        return torch.stack([given.get(at, blank) for at in range(len(self.infos))], 1)


def starts_after(step: Any) -> Tensor:
    """Which rows start an episode next: those that ended, and those that only waited to."""
    return step["done"] | ~step["valid"] if "valid" in step else step["done"]
