"""Opponents that never change: a random player, and saved policies."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.acting import Decision
from ppo_lightning.agents.continuous_heads import WIDEST
from ppo_lightning.agents.loading import load_agent
from ppo_lightning.games.lineup import Lineup
from ppo_lightning.spaces import PickEntry, Spaces
from ppo_lightning.spaces.masks import allowed_after
from ppo_lightning.spaces.ragged import packed
from ppo_lightning.storage import checkpoints, digests

RANDOM = "random"


class RandomPlayer:
    """Any allowed choice alike, and any number within bounds."""

    def __init__(self, spaces: Spaces, mask_axes: Mapping[str, Sequence[str]] = {}) -> None:
        """``mask_axes`` is the learner's, since only an agent knows the order of the choices."""
        self.spaces, self.entries, self.mask_axes = spaces, spaces.action, mask_axes

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.zeros(num_envs, 0)

    def act(self, observation: Any, mask: Tensor | None, state: Tensor, generator: Any) -> Decision:
        def uniform(*shape: int) -> Tensor:
            return torch.rand(len(state), *shape, generator=generator, device=state.device)

        action, start = {}, 0
        if self.spaces.ragged_masks:
            action = self._choices(observation, mask, uniform)
        for entry in self.entries:
            if entry.name in action:
                continue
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

    def _choices(
        self, observation: Any, mask: Tensor | None, uniform: Callable[[int], Tensor]
    ) -> dict[str, Tensor]:
        """The discrete entries, where some are over items or depend on others."""
        discrete = {entry.name: entry for entry in self.entries if entry.categorical}
        picks: dict[str, Tensor] = {}
        for name in filter(discrete.__contains__, dict.fromkeys([*self.mask_axes, *discrete])):
            entry, sizes = discrete[name], discrete[name].choices
            if isinstance(entry, PickEntry):
                items = packed(observation[entry.of]).count[:, None]
                sizes = [max(1, int(items.max()))]
                luck = (1 + uniform(*sizes)) * (torch.arange(*sizes).to(items) < items)
            else:
                luck = 1 + uniform(sum(sizes))
            if mask is not None:
                earlier = [picks[each][:, 0] for each in self.mask_axes.get(name, ())]
                luck *= allowed_after(mask[:, list(discrete).index(name)], earlier, sum(sizes))
            picks[name] = torch.stack([part.argmax(1) for part in luck.split(sizes, 1)], 1)
        return {
            name: picks[name].reshape(-1, *e.shape) + picks[name].new_tensor(e.low.tolist())
            for name, e in discrete.items()
        }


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
