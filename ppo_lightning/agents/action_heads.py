"""The heads of all of an action space's entries, as one distribution."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ppo_lightning.agents.heads import Head


class ActionHeads(nn.Module):
    """Entries are independent given the state, so log-probabilities, entropies and KLs add."""

    def __init__(self, heads: Sequence[Head]) -> None:
        super().__init__()
        self.heads: Any = nn.ModuleList(heads)
        self.names = [head.entry.name for head in heads]
        self.input_sizes = [head.input_size for head in heads]
        self.mask_sizes = [head.mask_size for head in heads]
        self.distribution_sizes = [head.distribution_size for head in heads]

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        # In fp32 under any precision: bf16 would round log-probabilities to two digits.
        parts = outputs.float().split(self.input_sizes, -1)
        masks = [None] * len(parts) if mask is None else mask.split(self.mask_sizes, -1)
        return torch.cat(
            [head(*given) for head, *given in zip(self.heads, parts, masks, strict=True)], -1
        )

    def sample(
        self, distribution: Tensor, generator: torch.Generator | None
    ) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """For ``[B, ...]``: the samples as the batch keeps them, and as environments take them."""
        kept, sent = {}, {}
        for name, head, part in self._split(distribution):
            action = head.sample(part, generator)
            kept[name] = action.reshape(-1, *head.shape)
            sent[name] = head.to_environment(action).reshape(-1, *head.shape)
        return kept, sent

    def log_prob(self, distribution: Tensor, action: dict[str, Tensor]) -> Tensor:
        lead = distribution.shape[:-1]
        return _add(
            [
                head.log_prob(part, action[name].reshape(*lead, head.size))
                for name, head, part in self._split(distribution)
            ]
        )

    def entropy(self, distribution: Tensor) -> Tensor:
        return _add([head.entropy(part) for _, head, part in self._split(distribution)])

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        pairs = zip(self._split(old), new.split(self.distribution_sizes, -1), strict=True)
        return _add([head.kl(before, after) for (_, head, before), after in pairs])

    def _split(self, distribution: Tensor) -> Iterator[tuple[str, Head, Tensor]]:
        parts = distribution.split(self.distribution_sizes, -1)
        return zip(self.names, self.heads, parts, strict=True)


def _add(terms: list[Tensor]) -> Tensor:
    return sum(terms[1:], terms[0])
