"""Choices of very unequal sizes, which one padded table would blow up."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ppo_lightning.agents.heads import Categorical, Head
from ppo_lightning.spaces import Entry


def needs_groups(entry: Entry) -> bool:
    padded = entry.size * max(entry.choices)
    return padded > max(4 * sum(entry.choices), 4096)


class GroupedCategorical(Head):
    """One ``Categorical`` for each power of two, so that padding at most doubles the memory."""

    choice_order: Tensor
    element_order: Tensor
    element_places: Tensor
    start: Tensor

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        choices, low, high = np.array(entry.choices), entry.low.ravel(), entry.high.ravel()
        powers = np.ceil(np.log2(choices))
        members = [powers == power for power in np.unique(powers)]
        self.groups: Any = nn.ModuleList(
            Categorical(replace(entry, low=low[chosen], high=high[chosen])) for chosen in members
        )
        self.input_size = self.mask_size = int(choices.sum())
        self.distribution_sizes: list[Any] = [group.distribution_size for group in self.groups]
        self.distribution_size = sum(self.distribution_sizes)
        order = np.argsort(powers, kind="stable")
        self.register_constant("element_order", order)
        self.register_constant("element_places", np.argsort(order))
        self.register_constant("choice_order", np.argsort(powers.repeat(choices), kind="stable"))
        self.register_constant("start", low.astype(np.int64))

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        sizes = [group.input_size for group in self.groups]
        chunks = outputs[..., self.choice_order].split(sizes, -1)
        masks: Any = [None] * len(sizes)
        if mask is not None:
            masks = mask[..., self.choice_order].split(sizes, -1)
        given = zip(self.groups, chunks, masks, strict=True)
        return torch.cat([group(chunk, allowed) for group, chunk, allowed in given], -1)

    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        samples = [group.sample(chunk, generator) for group, chunk in self._split(distribution)]
        return torch.cat(samples, -1)[..., self.element_places]

    def to_environment(self, action: Tensor) -> Tensor:
        return action + self.start

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        actions = action[..., self.element_order].split([group.size for group in self.groups], -1)
        pairs = zip(self._split(distribution), actions, strict=True)
        return torch.stack([group.log_prob(chunk, own) for (group, chunk), own in pairs]).sum(0)

    def entropy(self, distribution: Tensor) -> Tensor:
        return torch.stack(
            [group.entropy(chunk) for group, chunk in self._split(distribution)]
        ).sum(0)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        pairs = zip(self._split(old), self._split(new), strict=True)
        return torch.stack([group.kl(before, after) for (group, before), (_, after) in pairs]).sum(
            0
        )

    def _split(self, distribution: Tensor) -> list[tuple[Categorical, Tensor]]:
        chunks = distribution.split(self.distribution_sizes, -1)
        return list(zip(self.groups, chunks, strict=True))
