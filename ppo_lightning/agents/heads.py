"""Action heads: from a network's outputs to a distribution over one action entry.

A distribution is a plain tensor, so that the batch can hold it and the compiler can trace it.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.agents.items import Encoded
from ppo_lightning.errors import SettingError
from ppo_lightning.runtime import private
from ppo_lightning.spaces import Entry

# Finite, so that a masked choice adds 0 * MASKED to entropy and KL, where -inf would add NaN.
MASKED = -1e30


class Context(NamedTuple):
    """What a head may read beside its own outputs, for ``N`` steps."""

    features: Tensor  #: ``[N, features]``: the actor's, with any earlier choices mixed in
    earlier: Mapping[str, Tensor]  #: those choices by entry name, each ``[N, entry.size]``
    sets: Mapping[str, Encoded]  #: each observed set or graph, with its items' features
    width: int  #: of a distribution over items


class Head(private.WithConstants, ABC):
    """The distribution over one action entry. ``ActorCritic.make_head`` picks one for each.

    A distribution is an fp32 tensor ``[..., distribution_size]``, and an action is
    ``[..., entry.size]``. ``log_prob``, ``entropy`` and ``kl`` give one number for each step.
    """

    #: How many of the actor's outputs it reads.
    input_size: int
    #: How many numbers describe one distribution.
    distribution_size: int
    #: How many of the mask's flags it reads.
    mask_size = 0

    def __init__(self, entry: Entry) -> None:
        super().__init__()
        self.entry = entry
        self.size = entry.size
        self.shape = entry.shape

    def build_for(self, features: int, item_features: Mapping[str, int]) -> None:
        """Make any layers that read a ``Context``, whose widths these are."""

    def conditional(self, outputs: Tensor, mask: Tensor | None, context: Context) -> Tensor:
        """Override it in place of ``forward`` to read the features, items or earlier choices."""
        return self(outputs, mask)

    @abstractmethod
    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        """The distribution's parameters."""

    @abstractmethod
    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        """A sample; with no generator, the greedy action."""

    @abstractmethod
    def to_environment(self, action: Tensor) -> Tensor:
        """A sample as the environment takes it, within the entry's bounds."""

    @abstractmethod
    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        """Of a sample as ``sample`` gave it."""

    @abstractmethod
    def entropy(self, distribution: Tensor) -> Tensor:
        """Summed over the entry's elements."""

    @abstractmethod
    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        """KL(old, new), summed likewise."""

    def from_environment(self, action: Tensor) -> Tensor:
        """The inverse of ``to_environment``. Only cloning needs it."""
        raise SettingError(
            f"{type(self).__name__} cannot score recorded actions; write from_environment"
        )

    def before_rollout(self, num_envs: int, steps: int, generator: torch.Generator | None) -> None:
        """Called before so many samples in a row, which may then share their noise."""

    def after_rollout(self) -> None:
        """Called after the last of them."""


class Categorical(Head):
    """Independent choices, counted from 0: ``Discrete``, ``MultiDiscrete``, ``MultiBinary``."""

    start: Tensor
    source: Tensor
    exists: Tensor

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry)
        choices = np.array(entry.choices)
        self.width = int(choices.max())
        self.ragged = bool((choices != self.width).any())
        self.input_size = self.mask_size = int(choices.sum())
        self.distribution_size = self.size * self.width
        # Elements with fewer choices are padded to one width with masked ones.
        exists = np.arange(self.width) < choices[:, None]
        self.register_constant("exists", exists.ravel())
        self.register_constant("source", exists.cumsum() - 1)
        self.register_constant("start", entry.low.ravel().astype(np.int64))

    def forward(self, outputs: Tensor, mask: Tensor | None) -> Tensor:
        logits = outputs if mask is None else torch.where(mask, outputs, MASKED)
        if self.ragged:
            logits = torch.where(self.exists, logits[..., self.source], MASKED)
        if self.size == 1:
            return logits.log_softmax(-1)
        return self._by_element(logits).log_softmax(-1).flatten(-2)

    def noise(self, shape: Sequence[int], generator: torch.Generator) -> Tensor:
        """Gumbel noise: the largest of logits plus noise is a sample."""
        uniform = torch.rand(tuple(shape), generator=generator, device=generator.device)
        return -(-uniform.clamp(min=1e-20).log()).log()

    def sample(self, distribution: Tensor, generator: torch.Generator | None) -> Tensor:
        if generator is not None:
            distribution = distribution + self.noise(distribution.shape, generator)
        return self._by_element(distribution).argmax(-1)

    def to_environment(self, action: Tensor) -> Tensor:
        return action + self.start

    def from_environment(self, action: Tensor) -> Tensor:
        return action - self.start

    def log_prob(self, distribution: Tensor, action: Tensor) -> Tensor:
        chosen = action[..., None] == torch.arange(self.width, device=action.device)
        return torch.where(chosen.flatten(-2), distribution, 0).sum(-1)

    def entropy(self, distribution: Tensor) -> Tensor:
        return -self._expectation(distribution, distribution)

    def kl(self, old: Tensor, new: Tensor) -> Tensor:
        return self._expectation(old, old - new)

    def _expectation(self, distribution: Tensor, values: Tensor) -> Tensor:
        # Zeroing masked values keeps a scaled gradient from overflowing into inf * 0.
        return (distribution.exp() * torch.where(distribution > MASKED / 2, values, 0)).sum(-1)

    def _by_element(self, values: Tensor) -> Tensor:
        return values.reshape(*values.shape[:-1], self.size, self.width)
