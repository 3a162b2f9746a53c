"""One network from observations to features: encoders, a body, and memory if wanted."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn

from ppo_lightning.agents.encoders import CNN, Encoder, Flatten, OneHot
from ppo_lightning.agents.items import Encoded, Items
from ppo_lightning.agents.memory import Memory, Recurrent
from ppo_lightning.errors import ContractError, SettingError
from ppo_lightning.spaces import Entry, SetEntry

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
        widths = {entry.name: _build(encoder, entry) for entry, encoder in encoders}
        #: The width of an item's features, for each set or graph.
        self.item_features = {e.name: widths[e.name] for e, _ in encoders if type(e) is SetEntry}
        inputs = sum(widths.values())
        self.body = make_body(inputs)
        self.size = _output_size(self.body, inputs)
        self.memory = _built(memory, self.size, memory_size)
        self.state_size = self.memory.state_size if self.memory else 0
        self.size += self.memory.size if self.memory else 0

    def encode_sets(self, observation: dict[str, Any]) -> dict[str, Encoded]:
        """Heads read these too. ``forward`` takes them in place of the items."""
        sets = {}
        for name, width in self.item_features.items():
            value = observation[name]
            if not isinstance(value, Encoded):
                value = _encoded(self.encoders[self.names.index(name)], value, width)
            sets[name] = value
        return sets

    def forward(
        self, observation: dict[str, Any], state: Tensor | None, is_init: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Features, and the state after each step.

        With memory, ``is_init`` marks sequences ``[N, L]``; without it each row is one step.
        """
        sets, first = self.encode_sets(observation), observation[self.names[0]]
        if sets:
            lead = next(iter(sets.values())).items.shape
        else:
            lead = first.shape[: first.ndim - len(self.shapes[0])]
        encoded = [
            sets[name].whole if name in sets else encoder(observation[name].reshape(-1, *shape))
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


def _build(encoder: Encoder, entry: Entry) -> int:
    if isinstance(entry, SetEntry) and isinstance(encoder, Flatten | OneHot | CNN):
        raise SettingError(
            f"{type(encoder).__name__} needs a fixed size, and got ({entry}); use SetAttention or "
            "MessagePassing"
        )
    return encoder.build(entry)


def _encoded(encoder: nn.Module, items: Items, width: int) -> Encoded:
    pair, wanted = encoder(items), [(items.values.shape[0], width), (items.sizes.shape[0], width)]
    if not isinstance(pair, tuple) or [tuple(part.shape) for part in pair] != wanted:
        raise ContractError(
            f"{type(encoder).__name__} must return a pair: features for each item, and for each "
            f"observation, even an empty one. Here their shapes would be {wanted}"
        )
    return Encoded(items, pair[0], pair[1][: items.start.shape[0]])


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
