import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.component import Component, lend

if TYPE_CHECKING:
    from ppo_lightning.agents import Agent


class Transform(Component, ABC):
    """Runs once per rollout, after the agent has annotated it and before the estimator.

    Its metrics are logged under its class's name in snake case.
    """

    #: Whether it gets the agent that is being trained as ``self.agent``. One with a loss does.
    needs_agent = False

    @property
    def rows_factor(self) -> int:
        """For one that adds rows: how many its result has for each that it is given."""
        return 1

    @abstractmethod
    def forward(self, batch: TensorDict, gamma: float) -> TensorDict:
        """Return the changed ``[B, T]`` batch. ``gamma`` is the estimator's discount."""

    def loss(self, minibatch: TensorDict) -> dict[str, Tensor]:
        """For one that learns: what an objective returns, from the scored minibatch."""
        raise NotImplementedError

    @property
    def has_loss(self) -> bool:
        return type(self).loss is not Transform.loss

    def bind_to(self, name: str, agent: "Agent") -> None:
        super().bind_to(name, agent)
        if self.needs_agent or self.has_loss:
            lend(agent, self)


def shape_after(transform: Transform, shape: Sequence[int]) -> torch.Size:
    return torch.Size([shape[0] * transform.rows_factor, *shape[1:]])


def named_transforms(transforms: Iterable[Any]) -> dict[str, Transform]:
    """By their classes' names in snake case. A second of one class gets its position too."""
    named: dict[str, Transform] = {}
    for index, transform in enumerate(transforms):
        name = _snake_case(type(transform).__name__)
        named[f"{name}_{index}" if name in named else name] = transform
    return named


@functools.cache
def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
