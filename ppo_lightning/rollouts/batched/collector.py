"""What is the same for every batched simulator: checking a rollout, and scoring its episodes."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.advantages.sums import sum_so_far
from ppo_lightning.batch import unpack
from ppo_lightning.rollouts.collector import RolloutCollector, entry_key
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.reading import as_array


class BatchedCollector(RolloutCollector):
    spaces: Spaces
    #: The return and the length of each row's episode so far, ``[2, B]``.
    totals: Tensor

    def restart(self, seed: int) -> None:
        self.totals = torch.zeros(2, self.num_envs, device=self.state.device)

    def finish(self, steps: dict[str, Any]) -> TensorDict:
        """The batch, from ``[B, T]`` tensors. ``raw_reward`` and ``game_over`` keep the score."""
        batch = TensorDict(steps, [self.num_envs, self.steps], device=None)
        self.check(batch)
        reward = batch.pop("raw_reward", batch["reward"])
        done = batch.pop("game_over", batch["done"])
        terms = torch.stack([reward, batch.get("valid", torch.ones_like(done)).float()])
        terms[..., 0] += self.totals
        so_far = sum_so_far(terms, 1, done)
        self.totals = torch.where(done[:, -1], 0, so_far[..., -1])
        returns, lengths = torch.where(done, so_far, 0)
        batch["episode_return"], batch["episode_length"] = returns, lengths.long()
        return batch

    def check(self, batch: TensorDict) -> None:
        """Values leave the device only to name a fault."""
        for key in ("observation", "next_observation"):
            entries = unpack(batch[key], "observation")
            for entry in self.spaces.observation:
                if _is_suspect(entry, values := entries[entry.name]):
                    terminal = None if key == "observation" else as_array(batch["terminated"])
                    name = entry_key(key, entry.name)
                    self.require_in_space(name, entry, as_array(values), terminal)
        if not batch["reward"].sum().isfinite():
            self.require_finite("reward", as_array(batch["reward"]))
        if self.spaces.mask_source:
            sizes = [size for e in self.spaces.action if e.categorical for size in e.choices]
            allowed = torch.stack([part.any(-1) for part in batch[MASK].split(sizes, -1)])
            for step in (~allowed).any(0).any(0).nonzero()[:1].flatten().tolist():
                self.require_choices(self.spaces, as_array(batch[MASK][:, step]), step)


def _is_suspect(entry: Entry, values: Tensor) -> bool:
    if not entry.categorical:
        return values.is_floating_point() and not values.sum().isfinite()
    low, high = (values.new_tensor(bound.tolist()) for bound in (entry.low, entry.high))
    return bool(((values < low) | (values > high)).any())
