"""Memory: what a network carries from one step of an episode to the next."""

import math
from abc import abstractmethod
from typing import Literal

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, pad

from ppo_lightning.errors import require_range
from ppo_lightning.runtime.recorded import Recorded


class Memory(nn.Module, metaclass=Recorded):
    """A layer whose state is one flat tensor, which is all zeros at an episode's start.

    Give one to ``ActorCritic`` as its ``memory``. Each network that needs one builds a copy.

    Attributes:
        size: How many features ``read`` gives.
        state_size: How many numbers the state has.
    """

    size: int
    state_size: int

    def __init__(self) -> None:
        super().__init__()

    @abstractmethod
    def build(self, inputs: int) -> None:
        """Make the layers for this many features, and set ``size`` and ``state_size``."""

    @abstractmethod
    def step(self, features: Tensor, state: Tensor) -> Tensor:
        """From ``[N, inputs]`` and ``[N, state_size]`` to the state after this step."""

    def read(self, features: Tensor, state: Tensor) -> Tensor:
        """``[..., size]``, from a step's features and the state after it. By default its start."""
        return state[..., : self.size]

    def forward(self, features: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """The state after each step of ``[N, L]`` sequences, from ``[N]`` starting states."""
        states = []
        for inputs, restart in zip(features.unbind(1), is_init[..., None].unbind(1), strict=True):
            state = self.step(inputs, torch.where(restart, 0, state)).float()
            states.append(state)
        return torch.stack(states, 1)


class Recurrent(Memory):
    """An LSTM or a GRU, which ``ActorCritic`` takes by name."""

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, size: int) -> None:
        super().__init__()
        self.kind, self.size = kind, size
        self.state_size = 2 * size if kind == "lstm" else size
        self.build(inputs)

    def build(self, inputs: int) -> None:
        self.cell = (nn.LSTMCell if self.kind == "lstm" else nn.GRUCell)(inputs, self.size)

    def step(self, features: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(
                self.cell(features, (state[:, : self.size], state[:, self.size :])), -1
            ).float()
        return self.cell(features, state).float()


class Attention(Memory):
    """One layer of attention over the episode's latest steps, with relative positions.

    As in Transformer-XL (arXiv 1901.02860), steps from before the present sequence are read, and
    pass no gradient back. A rollout keeps ``window`` times the hidden width for each step.

    Args:
        window: How many steps it sees, the present one included.
        size: The width of its output.
        heads: How many places it can attend to at once.
    """

    def __init__(self, window: int = 32, size: int = 64, heads: int = 4) -> None:
        super().__init__()
        for name, value in (("window", window), ("size", size), ("heads", heads)):
            require_range(name, value, 1)
        self.window, self.size, self.heads = window, size, heads

    def build(self, inputs: int) -> None:
        self.state_size = self.window * (inputs + 1)
        self.content_query = nn.Linear(inputs, self.heads * inputs)
        self.position_query = nn.Linear(inputs, self.heads * self.size)
        self.positions = nn.Parameter(torch.randn(self.size, self.window))
        self.output = nn.Linear((self.heads + 1) * inputs, self.size)

    def step(self, features: Tensor, state: Tensor) -> Tensor:
        # The 1 marks a slot as filled, so the zeros of a new episode are an empty window.
        slot = pad(_standardized(features), (0, 1), value=1)
        return torch.cat([slot, state[:, : -slot.shape[1]]], 1)

    def read(self, features: Tensor, state: Tensor) -> Tensor:
        slots = state.unflatten(-1, (self.window, -1))
        past, filled = slots[..., :-1], slots[..., None, :, -1] > 0
        now = _standardized(features)
        # The keys' and values' weights are folded into the query and the output, and so are
        # applied once a step, not once a slot.
        by_content = self.content_query(now).unflatten(-1, (self.heads, -1)) @ past.mT
        by_position = self.position_query(now).unflatten(-1, (self.heads, -1)) @ self.positions
        scores = by_content / math.sqrt(now.shape[-1]) + by_position / math.sqrt(self.size)
        attended = scores.masked_fill(~filled, -math.inf).softmax(-1) @ past
        return self.output(torch.cat([now, attended.flatten(-2)], -1)).tanh()


def _standardized(features: Tensor) -> Tensor:
    return layer_norm(features.float(), features.shape[-1:])
