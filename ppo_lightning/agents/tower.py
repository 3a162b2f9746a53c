"""One network from observations to features: encoders, a body, and memory if wanted."""

from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from ppo_lightning.agents.encoders import Encoder
from ppo_lightning.errors import ContractError
from ppo_lightning.spaces import Entry


class Memory(nn.Module):
    """An LSTM or GRU whose state is one tensor, and is cleared at each episode's first step."""

    def __init__(self, kind: Literal["lstm", "gru"], inputs: int, size: int) -> None:
        super().__init__()
        self.cell = (nn.LSTMCell if kind == "lstm" else nn.GRUCell)(inputs, size)
        self.size = size
        self.state_size = 2 * size if kind == "lstm" else size

    def step(self, features: Tensor, state: Tensor) -> Tensor:
        if isinstance(self.cell, nn.LSTMCell):
            return torch.cat(
                self.cell(features, (state[:, : self.size], state[:, self.size :])), -1
            ).float()
        return self.cell(features, state).float()

    def forward(self, features: Tensor, state: Tensor, is_init: Tensor) -> Tensor:
        """The state after each step of ``[N, L]`` sequences, from ``[N]`` starting states."""
        states = []
        for inputs, restart in zip(features.unbind(1), is_init[..., None].unbind(1), strict=True):
            state = self.step(inputs, torch.where(restart, 0, state))
            states.append(state)
        return torch.stack(states, 1)


class Tower(nn.Module):
    def __init__(
        self,
        encoders: Sequence[tuple[Entry, Encoder]],
        make_body: Callable[[int], nn.Module],
        memory: Literal["lstm", "gru"] | None = None,
        memory_size: int = 0,
    ) -> None:
        super().__init__()
        self.names = [entry.name for entry, _ in encoders]
        self.shapes = [entry.shape for entry, _ in encoders]
        self.encoders = nn.ModuleList(encoder for _, encoder in encoders)
        inputs = sum(encoder.build(entry) for entry, encoder in encoders)
        self.body = make_body(inputs)
        self.size = _output_size(self.body, inputs)
        self.memory = Memory(memory, self.size, memory_size) if memory else None
        self.state_size = self.memory.state_size if self.memory else 0
        self.size += memory_size if memory else 0

    def forward(
        self, observation: dict[str, Tensor], state: Tensor | None, is_init: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Features, and the state after each step.

        With memory, ``is_init`` marks sequences ``[N, L]``; without it each row is one step.
        """
        first = observation[self.names[0]]
        lead = first.shape[: first.ndim - len(self.shapes[0])]
        parts = [
            encoder(observation[name].reshape(-1, *shape))
            for name, shape, encoder in zip(self.names, self.shapes, self.encoders, strict=True)
        ]
        features = self.body(parts[0] if len(parts) == 1 else torch.cat(parts, -1))
        if len(lead) != 1:
            features = features.reshape(*lead, features.shape[-1])
        if self.memory is None or state is None:
            return features, state
        after = (
            self.memory.step(features, state)
            if is_init is None
            else self.memory(features, state, is_init)
        )
        # The present step also bypasses the memory, which then has only the past to learn.
        return torch.cat([features, after[..., : self.memory.size]], -1), after


def _output_size(body: nn.Module, inputs: int) -> int:
    training = body.training
    with torch.no_grad():
        output = body.eval()(torch.zeros(2, inputs))
    body.train(training)
    if not isinstance(output, Tensor) or output.ndim != 2:
        raise ContractError(
            f"make_body's {type(body).__name__} must map [N, inputs] to [N, features]"
        )
    return output.shape[1]
