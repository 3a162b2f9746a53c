"""Opponents that never change: a random player, and saved policies."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.acting import Decision
from ppo_lightning.agents.heads import WIDEST
from ppo_lightning.agents.loading import load_agent
from ppo_lightning.games.lineup import Lineup
from ppo_lightning.spaces import Spaces
from ppo_lightning.storage import checkpoints, digests

RANDOM = "random"


class RandomPlayer:
    """Any allowed choice alike, and any number within bounds."""

    def __init__(self, spaces: Spaces) -> None:
        self.entries = spaces.action

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, 0)

    def act(self, observation: Any, mask: Tensor | None, state: Tensor, generator: Any) -> Decision:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(len(state), *shape, generator=generator, device=state.device)

        action, start = {}, 0
        for entry in self.entries:
            if entry.categorical:
                luck = 1 + uniform(sum(entry.choices))
                if mask is not None:
                    luck *= mask[:, start : start + luck.shape[1]]
                start += luck.shape[1]
                picks = torch.stack([part.argmax(1) for part in luck.split(entry.choices, 1)], 1)
                value = picks.reshape(-1, *entry.shape) + picks.new_tensor(entry.low.tolist())
            else:
                bounded = (entry.low > -WIDEST) & (entry.high < WIDEST)
                low, high = (
                    state.new_tensor(np.where(bounded, bound, np.clip(unit, entry.low, entry.high)))
                    for bound, unit in ((entry.low, -1), (entry.high, 1))
                )
                value = low + (high - low) * uniform(*entry.shape)
            action[entry.name] = value if entry.dtype.kind == "f" else value.round()
        return Decision(action, {}, state)


class SavedPlayer:
    """A saved policy as it was when read, with its own normalisers and origins."""

    def __init__(self, source: str) -> None:
        self.source, self.stamp = source, _stamp(source)
        self.agent, self.spaces = load_agent(source)
        self.digest = digests.of_tensors(filter(torch.is_tensor, self.agent.state_dict().values()))

    @property
    def is_outdated(self) -> bool:
        return self.stamp != _stamp(self.source)

    def join(self, spaces: Spaces, device: torch.device) -> "SavedPlayer":
        """Get ready to act on what a run with these spaces observes."""
        self.lineup = Lineup(self.source, spaces, self.spaces, device)
        self.agent.to(device)
        return self

    def initial_state(self, num_envs: int) -> Tensor:
        return self.agent.initial_state(num_envs)

    def act(self, observation: Any, mask: Tensor | None, state: Tensor, generator: Any) -> Decision:
        return self.lineup.act(self.agent, observation, mask, state, generator)


def _stamp(source: str) -> tuple[Path, int, int]:
    path = checkpoints.find_checkpoint(source)
    return path, path.stat().st_mtime_ns, path.stat().st_size
