"""One network from observations to features: encoders, a body, and memory if wanted."""

import copy
from collections.abc import Callable, Sequence
from typing import Literal

import torch
from torch import Tensor, nn

from ppo_lightning.agents.encoders import Encoder
from ppo_lightning.agents.memory import Memory, Recurrent
from ppo_lightning.errors import ContractError
from ppo_lightning.spaces import Entry

MemoryChoice = Literal["lstm", "gru"] | Memory | None


class Tower(nn.Module):
    def __init__(
        self,
        encoders: Sequence[tuple[Entry, Encoder]],
        make_body: Callable[[int], nn.Module],
        memory: MemoryChoice = None,
        memory_size: int = 0,
    ) -> None:
        super().__init__()
        self.names = [entry.name for entry, _ in encoders]
        self.shapes = [entry.shape for entry, _ in encoders]
        self.encoders = nn.ModuleList(encoder for _, encoder in encoders)
        inputs = sum(encoder.build(entry) for entry, encoder in encoders)
        self.body = make_body(inputs)
        self.size = _output_size(self.body, inputs)
        self.memory = _built(memory, self.size, memory_size)
        self.state_size = self.memory.state_size if self.memory else 0
        self.size += self.memory.size if self.memory else 0

    def forward(
        self, observation: dict[str, Tensor], state: Tensor | None, is_init: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Features, and the state after each step.

        With memory, ``is_init`` marks sequences ``[N, L]``; without it each row is one step.
        """
        first = observation[self.names[0]]
        lead = first.shape[: first.ndim - len(self.shapes[0])]
        encoded = [
            encoder(observation[name].reshape(-1, *shape))
            for name, shape, encoder in zip(self.names, self.shapes, self.encoders, strict=True)
        ]
        features = self.body(encoded[0] if len(encoded) == 1 else torch.cat(encoded, -1))
        if len(lead) != 1:
            features = features.reshape(*lead, features.shape[-1])
        if self.memory is None or state is None:
            return features, state
        after = (
            self.memory.step(features, state).float()
            if is_init is None
            else self.memory(features, state, is_init)
        )
        # The present step also bypasses the memory, which then has only the past to learn.
        return torch.cat([features, self.memory.read(features, after)], -1), after


def _built(choice: MemoryChoice, inputs: int, size: int) -> Memory | None:
    if choice is None or isinstance(choice, str):
        return choice and Recurrent(choice, inputs, size)
    memory, name = copy.deepcopy(choice), type(choice).__name__
    memory.build(inputs)
    if not (hasattr(memory, "size") and hasattr(memory, "state_size")):
        raise ContractError(f"{name}.build must set size and state_size")
    with torch.no_grad():
        features, state = torch.zeros(2, inputs), torch.zeros(2, memory.state_size)
        after = memory.step(features, state)
        if not isinstance(after, Tensor) or after.shape != state.shape:
            raise ContractError(f"{name}.step must return one tensor, [N, {memory.state_size}]")
        if memory.read(features[:, None], after[:, None]).shape != (2, 1, memory.size):
            raise ContractError(f"{name}.read must return [..., {memory.size}], as its size says")
    return memory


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
