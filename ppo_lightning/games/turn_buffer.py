"""The rollout buffer for rows that fill at their own pace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.games.vector import EARLY
from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.environments import Ending, Environments
from ppo_lightning.spaces import MASK, Arrays
from ppo_lightning.spaces.ragged import from_numpy
from ppo_lightning.spaces.tensors import bare, each


class TurnBuffer:
    """A row's latest step is open from its move until its next turn, or its episode's end."""

    def __init__(self, envs: Environments, steps: int, signals: Sequence[str]) -> None:
        self.envs, self.shape = envs, (envs.num_envs, steps)
        self.count = np.zeros(envs.num_envs, np.int64)
        self.is_open = np.zeros(envs.num_envs, bool)
        # Padding repeats what the row last saw, so that it lies in the spaces.
        self.observation, self.following = (
            {name: np.repeat(now[:, None], steps, 1) for name, now in envs.observation.items()}
            for _ in range(2)
        )
        self.signals = signals
        self.info: Arrays = {}
        self.arrays: Arrays = {
            key: np.zeros(self.shape, bool) for key in ("is_init", "done", "terminated", "carried")
        }
        self.arrays["reward"] = np.zeros(self.shape, np.float32)
        #: A reward from before an episode's first move counts in its return, and not in that step.
        self.early = np.zeros(self.shape, np.float32)
        if envs.mask is not None:
            self.arrays[MASK] = np.repeat(envs.spaces.all_allowed(envs.num_envs)[:, None], steps, 1)
        #: For each step, which of ``latest_records`` holds its action. Below 0, ``records`` does.
        self.call = np.zeros(self.shape, np.int64)
        #: What the agent recorded in its latest calls, for all rows; and for each step, before.
        self.latest_records: list[TensorDict] = []
        self.records: TensorDict | None = None
        #: For a step that ends an episode, the move of the rollout on which it did.
        self.ended_at = np.zeros(self.shape, np.int64)

    def open(
        self,
        rows: np.ndarray,
        record: TensorDict,
        observation: Arrays,
        mask: Any,
        is_init: np.ndarray,
    ) -> None:
        # Where many agents move one at a time, most of each record is of no step.
        if len(self.latest_records) > 2 * self.shape[1]:
            self._gather_records()
        at, call = (rows.nonzero()[0], self.count[rows]), len(self.latest_records)
        self.latest_records.append(record)
        for name, values in observation.items():
            self.observation[name][at] = values[rows]
        if mask is not None:
            self.arrays[MASK][at] = mask[rows]
        self.arrays["is_init"][at], self.call[at] = is_init[rows], call
        self.count += rows
        self.is_open |= rows

    def add(self, endings: list[Ending], move: int) -> None:
        """Give the steps that are open what the games' latest step brought."""
        self.arrays["reward"][self._latest(self.is_open)] += self.envs.reward[self.is_open]
        for row, info in enumerate(self.envs.info):
            if EARLY in info and self.is_open[row]:
                self.early[row, self.count[row] - 1] = info[EARLY]
            for key in self.envs.info_keys:
                if key in info:
                    # An opponent's goes nowhere, but shows that the game reports this key.
                    at = row, self.count[row] - 1 if self.is_open[row] else slice(0)
                    infos.write(self.info, key, info[key], key in self.signals, self.shape, at)
        for ending in endings:
            if self.is_open[ending.env]:  # or it is an opponent's
                self._end(ending, move)

    def close(self, rows: np.ndarray) -> None:
        """Their turn has come again."""
        rows = rows & self.is_open
        for name, values in self.envs.observation.items():
            self.following[name][self._latest(rows)] = values[rows]
        self.is_open &= ~rows

    def stacked(self) -> dict[str, Any]:
        """Open steps wait for the next rollout, and a row that stops early is cut where it does."""
        valid = np.arange(self.shape[1]) < (self.count - self.is_open)[:, None]
        over = self.arrays["done"]
        cut = valid & ~np.roll(valid, -1, 1) & ~over
        steps = self.arrays | {
            "observation": bare(self.observation),
            "next_observation": bare(self.following),
            "raw_reward": self.arrays["reward"] + self.early,
            "valid": valid,
            "cut": cut,
            "done": over | cut,
            "game_over": over,
            "info": self.info,
        }
        return each(from_numpy, steps) | dict(self._gather_records().items())

    def _end(self, ending: Ending, move: int) -> None:
        at = ending.env, self.count[ending.env] - 1
        for name, value in ending.observation.items():
            self.following[name][at] = value
        self.arrays["done"][at], self.arrays["terminated"][at] = True, ending.terminated
        self.ended_at[at], self.is_open[ending.env] = move, False

    def _gather_records(self) -> TensorDict:
        """Each step's own record. Padding has its row's first."""
        stacked = TensorDict.stack(self.latest_records, 1)
        call = torch.from_numpy(self.call)
        if self.records is None:
            self.records = stacked[torch.arange(len(call))[:, None], call]
        else:
            row, step = (call >= 0).nonzero(as_tuple=True)
            self.records[row, step] = stacked[row, call[row, step]]
        self.call, self.latest_records = np.full(self.shape, -1), []
        return self.records

    def _latest(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows.nonzero()[0], self.count[rows] - 1
