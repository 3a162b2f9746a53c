"""The steps that one policy would learn from, kept for the statistics."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.batch import unpack
from ppo_lightning.checking.features import ACTION_COLUMNS, OBSERVATION_COLUMNS, encoded
from ppo_lightning.checking.random_policy import actions_of
from ppo_lightning.spaces import Entry, Spaces, Team
from ppo_lightning.spaces.teams import INDEX, TEAM

#: Of a large batch only so many rows are kept, so that each has long trajectories.
MOST_ROWS = 16


class Transitions(NamedTuple):
    """``N`` steps, one row's after another's. The first three are encoded as columns."""

    observation: Tensor
    action: Tensor
    next_observation: Tensor
    reward: Tensor
    terminated: Tensor
    done: Tensor
    #: How many steps follow in the same episode.
    remaining: Tensor


class Recorder:
    """Keeps the steps of a single agent, or of one team in a game."""

    def __init__(self, spaces: Spaces, number: int = 0) -> None:
        self.spaces, self.number = spaces, number
        team = spaces.teams[number] if spaces.teams else Team("", (), spaces)
        self.team = team.name if len(spaces.teams) > 1 else None
        # Which agent it is, the library has added. It would predict its own next value.
        seen = [e for e in team.spaces.observation if not (spaces.teams and e.name == INDEX)]
        self.observed, self.acted = self._as_in_batch(seen), self._as_in_batch(team.spaces.action)
        self.parts: list[dict[str, Tensor]] = []
        self.count = 0

    def _as_in_batch(self, entries: Sequence[Entry]) -> list[Entry]:
        prefix = "" if self.team is None else f"{self.team}/"
        return [replace(entry, name=prefix + entry.name) for entry in entries]

    def own_rows(self, batch: TensorDict) -> TensorDict:
        if self.team is None:
            return batch
        return batch[batch["observation"][TEAM][:, 0] == self.number]

    def add(self, batch: TensorDict) -> None:
        batch = self.own_rows(batch)[:MOST_ROWS]
        now, later = (
            encoded(self.observed, unpack(batch[key], "observation"), OBSERVATION_COLUMNS)
            for key in ("observation", "next_observation")
        )
        # The batch has an image's next observation only where an episode or the rollout ends.
        within = torch.where(batch["done"][:, :-1, None], later[:, :-1], now[:, 1:])
        valid = counted(batch)
        part = {
            "observation": now,
            "action": encoded(self.acted, actions_of(self.spaces, batch), ACTION_COLUMNS),
            "next_observation": torch.cat([within, later[:, -1:]], 1),
            "reward": batch["reward"],
            "terminated": batch["terminated"],
            "done": ends_episode(batch),
            "valid": valid,
        }
        self.parts.append(part)
        self.count += int(valid.sum())

    def transitions(self) -> Transitions:
        whole = {key: torch.cat([part[key] for part in self.parts], 1) for key in self.parts[0]}
        valid = whole.pop("valid")
        steps = {key: values[valid] for key, values in whole.items()}
        ends_row = valid.cumsum(1) == valid.sum(1, keepdim=True)
        ends = (steps["done"] | ends_row[valid]).nonzero().flatten()
        places = torch.arange(self.count)
        return Transitions(**steps, remaining=ends[torch.searchsorted(ends, places)] - places)


def counted(batch: TensorDict) -> Tensor:
    return batch.get("valid", torch.ones_like(batch["done"]))


def ends_episode(batch: TensorDict) -> Tensor:
    """In a game, ``done`` also marks where a row is cut."""
    return batch["done"] & ~batch["cut"] if "cut" in batch.keys() else batch["done"]
