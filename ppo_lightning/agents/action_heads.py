"""The heads of all of an action space's entries, as one distribution."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppo_lightning.agents.heads import Head
from ppo_lightning.agents.items import Encoded


class Drawn(NamedTuple):
    distribution: Tensor
    kept: dict[str, Tensor]  #: the samples, as the batch keeps them
    sent: dict[str, Tensor]  #: and as environments take them


class Scored(NamedTuple):
    distribution: Tensor
    log_prob: Tensor
    entropy: Tensor
    kl: Tensor


class ActionHeads(nn.Module):
    """Entries are independent given the state, so log-probabilities, entropies and KLs add."""

    #: Whether some entry's distribution depends on what was drawn for another.
    is_chain = False

    def __init__(self, heads: Sequence[Head]) -> None:
        super().__init__()
        self.heads: Any = nn.ModuleList(heads)
        self.names = [head.entry.name for head in heads]
        self._read_sizes()

    def build_for(self, features: int, item_features: Mapping[str, int]) -> None:
        for head in self.heads:
            head.build_for(features, item_features)
        self._read_sizes()

    def last_layers(self) -> list[nn.Module]:
        """Those of its own that should start small, so that actions start near uniform."""
        return []

    def draw(
        self,
        outputs: Tensor,
        mask: Any,
        features: Tensor,
        sets: Mapping[str, Encoded],
        generator: torch.Generator | None,
    ) -> Drawn:
        distribution = self(outputs, mask)
        return Drawn(distribution, *self.sample(distribution, generator))

    def score(
        self,
        outputs: Tensor,
        mask: Any,
        features: Tensor,
        sets: Mapping[str, Encoded],
        action: dict[str, Tensor],
        old: Any,
    ) -> Scored:
        new = self(outputs, mask)
        return Scored(new, self.log_prob(new, action), self.entropy(new), self.kl(old, new))

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        # In fp32 under any precision: bf16 would round log-probabilities to two digits.
        chunks = _cut(outputs.float(), self.input_sizes)
        masks = [None] * len(chunks) if mask is None else _cut(mask, self.mask_sizes)
        made = [head(*given) for head, *given in zip(self.heads, chunks, masks, strict=True)]
        return made[0] if len(made) == 1 else torch.cat(made, -1)

    def sample(
        self, distribution: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For ``[B, ...]``: the samples as the batch keeps them, and as environments take them."""
        kept, sent = {}, {}
        for name, head, chunk in self._split(distribution):
            action = head.sample(chunk, generator)
            kept[name] = action.reshape(-1, *head.shape)
            sent[name] = head.to_environment(action).reshape(-1, *head.shape)
        return kept, sent

    def from_environment(self, action: dict[str, Tensor]) -> dict[str, Tensor]:
        """For ``[N, ...]``: the samples that ``sample`` would have sent as these actions."""
        return {
            name: head.from_environment(action[name].reshape(-1, head.size)).reshape(
                -1, *head.shape
            )
            for name, head in zip(self.names, self.heads, strict=True)
        }

    def log_prob(self, distribution: Tensor, action: dict[str, Tensor]) -> Tensor:
        lead = distribution.shape[:-1]
        return _add(
            [
                head.log_prob(chunk, action[name].reshape(*lead, head.size))
                for name, head, chunk in self._split(distribution)
            ]
        )

    def entropy(self, distribution: Tensor) -> Tensor:
        return _add([head.entropy(chunk) for _, head, chunk in self._split(distribution)])

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        pairs = zip(self._split(old), _cut(new, self.distribution_sizes), strict=True)
        return _add([head.kl(before, after) for (_, head, before), after in pairs])

    def parts(self, distribution: Tensor) -> Sequence[Tensor]:
        """Each head's own."""
        return _cut(distribution, self.distribution_sizes)

    def _split(self, distribution: Tensor) -> Iterator[tuple[str, Head, Tensor]]:
        return zip(self.names, self.heads, self.parts(distribution), strict=True)

    def _read_sizes(self) -> None:
        self.input_sizes = [head.input_size for head in self.heads]
        self.mask_sizes = [head.mask_size for head in self.heads]
        self.distribution_sizes = [head.distribution_size for head in self.heads]


def _cut(values: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    # Run eagerly, even a split into one chunk costs a step forward and a copy backward.
    return [values] if len(sizes) == 1 else values.split(sizes, -1)


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
