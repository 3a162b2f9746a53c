"""A simulator written as three pure functions of tensors."""

from abc import ABC, abstractmethod
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor, nn

State = dict[str, Tensor]


class TensorEnv(nn.Module, ABC):
    """Steps all of its copies at once, so that acting and stepping can compile together.

    The state is a dict of tensors, each with one row for each copy. The methods change nothing,
    and may call ``torch.rand`` and its like. The collector owns resets, the time limit, the final
    observation and the random state.

    Attributes:
        observation_space: Of one copy. An entry ``action_mask`` is obeyed as a mask.
        action_space: Of one copy.
        max_episode_steps: The time limit, or None.
    """

    observation_space: gym.Space[Any]
    action_space: gym.Space[Any]
    max_episode_steps: int | None = None
    _on_device: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("_on_device", torch.zeros(()), persistent=False)

    @property
    def device(self) -> torch.device:
        """Where new tensors belong. Buffers follow it."""
        return self._on_device.device

    @abstractmethod
    def reset(self, num_envs: int) -> State:
        """A fresh state for every row."""

    @abstractmethod
    def observe(self, state: State) -> Any:
        """Tensors ``[B, ...]``, nested as ``observation_space`` is."""

    @abstractmethod
    def step(self, state: State, action: Any) -> tuple[Any, ...]:
        """The next state, the reward ``[B]``, and whether the episode has terminated ``[B]``.

        A fourth item, a dict of ``[B]`` tensors, holds any signals.
        """
