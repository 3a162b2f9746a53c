"""A rollout whose rows fill at their own pace."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ppo_lightning.rollouts.environments import Ending, Environments
from ppo_lightning.spaces import MASK, Arrays


class Tape:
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
        self.info = {name: np.zeros(self.shape, np.float32) for name in signals}
        self.arrays: Arrays = {
            key: np.zeros(self.shape, bool) for key in ("is_init", "done", "terminated", "carried")
        }
        self.arrays |= {
            key: np.zeros(self.shape, np.float32) for key in ("reward", "episode_return")
        }
        self.arrays["episode_length"] = np.zeros(self.shape, np.int64)
        if envs.mask is not None:
            self.arrays[MASK] = np.ones((*self.shape, envs.mask.shape[1]), bool)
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
            self.gather_records()
        at, call = (rows.nonzero()[0], self.count[rows]), len(self.latest_records)
        self.latest_records.append(record)
        for name, values in observation.items():
            self.observation[name][at] = values[rows]
        if mask is not None:
            self.arrays[MASK][at] = mask[rows]
        self.arrays["is_init"][at], self.call[at] = is_init[rows], call
        self.count += rows
        self.is_open |= rows

    def gather_records(self) -> TensorDict:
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

    def credit(self) -> None:
        """Add what the games' latest step brought to the steps that are open."""
        self.arrays["reward"][self._latest(self.is_open)] += self.envs.reward[self.is_open]

    def close(self, rows: np.ndarray) -> None:
        """Their turn has come again."""
        rows = rows & self.is_open
        for name, values in self.envs.observation.items():
            self.following[name][self._latest(rows)] = values[rows]
        self.is_open &= ~rows

    def end(self, ending: Ending, move: int) -> None:
        if not self.is_open[ending.env]:  # an opponent's
            return
        at = ending.env, self.count[ending.env] - 1
        for name, value in ending.observation.items():
            self.following[name][at] = value
        self.arrays["done"][at], self.arrays["terminated"][at] = True, ending.terminated
        assert ending.score is not None
        self.arrays["episode_return"][at], self.arrays["episode_length"][at] = ending.score
        self.ended_at[at], self.is_open[ending.env] = move, False

    def cut(self) -> None:
        """Open steps wait for the next rollout, and a row that stops early is cut where it does."""
        closed = self.count - self.is_open
        self.arrays["valid"] = np.arange(self.shape[1]) < closed[:, None]
        valid, done = self.arrays["valid"], self.arrays["done"]
        self.arrays["cut"] = valid & ~np.roll(valid, -1, 1) & ~done
        done |= self.arrays["cut"]

    def _latest(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return rows.nonzero()[0], self.count[rows] - 1
