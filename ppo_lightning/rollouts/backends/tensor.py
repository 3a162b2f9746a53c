"""The back end that holds a ``TensorEnv``'s state, and adds its resets and time limit."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.rollouts.backends import attributes
from ppo_lightning.rollouts.backends import tensor_making as making
from ppo_lightning.rollouts.environments import (
    BatchedEnvironments,
    CannotSnapshot,
    PartlyRestored,
    failure,
)
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.rollouts.snapshots import tensors as snapshots
from ppo_lightning.rollouts.tensor_env import State, TensorEnv
from ppo_lightning.runtime import randomness
from ppo_lightning.spaces import MASK, Spaces, tensors
from ppo_lightning.spaces.tensors import Tensors, choose, each, per_row
from ppo_lightning.storage.state.attributes import Attributes

#: What one step hands to the next: the ``state``, what is ``seen`` of it, the steps ``elapsed``.
Carry = dict[str, Any]


class Functional(BatchedEnvironments):
    """``transition`` is a pure function of fixed shapes, which ``step`` applies to ``now``."""

    def __init__(
        self, env: TensorEnv, spaces: Spaces, num_envs: int, info_keys: Sequence[str] = ()
    ) -> None:
        super().__init__(spaces, num_envs, info_keys)
        self.env, self.name = env, type(env).__name__
        self.run_on(torch.Generator(env.device))
        #: The attributes that ``set_attr`` has reached, which may be a shipped class's.
        self.changed: set[str] = set()

    @classmethod
    def read_spaces(cls, make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
        return making.read_spaces(make, drop, use_masks)

    @classmethod
    def open(
        cls, make: EnvMaker, spaces: Spaces, num_envs: int, info_keys: Sequence[str]
    ) -> "Functional":
        return cls(making.make_tensor_env(make), spaces, num_envs, info_keys)

    @classmethod
    def open_for_evaluation(cls, make: EnvMaker, spaces: Spaces, episodes: int) -> "Functional":
        return cls.open(make, spaces, make.num_envs, ())  # its buffers may have a row for each

    def run_on(self, generator: torch.Generator) -> None:
        """Move to this generator's device, and draw from it."""
        self.env, self.generator = self.env.to(generator.device), generator
        #: Finds what a user's class has changed since now, beside its buffers.
        self.attributes = Attributes(dict(self.env.named_modules(prefix="simulator")))

    @torch.no_grad()
    def reset(self, seed: int) -> None:
        self.generator.manual_seed(seed)
        try:
            with randomness.drawing_from(self.generator):
                self.go_to(each(lambda value: value.contiguous().clone(), self._begin()))
            with randomness.drawing_from(torch.Generator(self.env.device)):
                first = self.env.observe(self.now["state"])
            tensors.check_first(self.spaces, first, self.spaces.given_mask(first, {}))
        except Exception as error:
            raise failure(f"{self.name} failed at its start", error) from error

    def step(self, actions: Tensors) -> dict[str, Any]:
        try:
            with randomness.drawing_from(self.generator):
                now, outcome = self.transition(self.now, actions)
        except Exception as error:
            raise failure(f"{self.name} failed in step", error) from error
        self.go_to(now)
        return outcome

    def go_to(self, now: Carry) -> None:
        self.now, self.observation, self.mask = now, now["seen"]["entries"], now["seen"].get(MASK)

    def transition(self, now: Carry, actions: Tensors) -> tuple[Carry, dict[str, Any]]:
        """One step of every row: what the next one starts from, and what ``step`` returns."""
        rows, action = self.num_envs, tensors.nest_actions(self.spaces, actions)
        state, reward, terminated, *info = self.env.step(now["state"], action)
        after: Carry = {"state": state, "seen": self._see(state), "elapsed": now["elapsed"] + 1}
        done = terminated = per_row("terminated", terminated, rows, torch.bool)
        if self.env.max_episode_steps is not None:
            done = terminated | (after["elapsed"] >= self.env.max_episode_steps)
        outcome = {
            "next_observation": after["seen"]["entries"],
            "reward": per_row("the reward", reward, rows, torch.float32),
            "terminated": terminated,
            "done": done,
            "info": {key: self._reported(key, *info) for key in self.info_keys},
        }
        fresh = self._begin()
        making.require_alike(state, fresh["state"])
        return choose(done, fresh, after), outcome

    def _reported(self, key: str, info: Mapping[str, Tensor] | None = None) -> Tensor:
        if info is None or key not in info:
            setting = "signals" if key in self.signals else "info_keys"
            raise ValueError(
                f"{setting} names '{key}', so step must return a fourth item, a dict with it"
            )
        if key in self.signals or info[key].shape[:1] != (self.num_envs,):
            return per_row(f"info['{key}']", info[key], self.num_envs, torch.float32)
        return tensors.as_tensor(info[key]).float()

    def _begin(self) -> Carry:
        state = self.env.reset(self.num_envs)
        making.require_rows(state, self.num_envs)
        elapsed = torch.zeros(self.num_envs, dtype=torch.long, device=self.env.device)
        return {"state": state, "seen": self._see(state), "elapsed": elapsed}

    def _see(self, state: State) -> dict[str, Any]:
        observation, rows = self.env.observe(state), self.num_envs
        seen: dict[str, Any] = {"entries": tensors.read_observation(self.spaces, observation, rows)}
        if self.spaces.mask_source:
            mask = self.spaces.given_mask(observation, {})
            seen[MASK] = tensors.read_mask(self.spaces, mask, rows)
        return seen

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        return attributes.call(self.env, self.num_envs, name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        attributes.set_attr(self.env, self.num_envs, name, values)
        self.changed.add(name)

    def snapshot(self) -> dict[str, bytes]:
        held = {"now": self.now, "buffers": self.env.state_dict()}
        saved = each(lambda value: value.to("cpu", copy=True), held)
        saved["own"], saved["attributes"] = self.attributes.capture(), {}
        for name in sorted(self.changed):
            value = getattr(self.env, name)
            if torch.is_tensor(value):
                saved["attributes"][name] = value.to("cpu", copy=True)
            elif isinstance(value, int | float | np.number):
                saved["attributes"][name] = np.asarray(value).item()
        return snapshots.dump(saved)

    def restore(self, snapshot: Any) -> None:
        saved, device = snapshots.load(snapshot), self.env.device
        try:
            making.require_alike(saved["now"], self.now)
            self.env.load_state_dict(saved["buffers"])
        except (ValueError, RuntimeError) as error:
            raise CannotSnapshot("the simulator's state has changed its form") from error
        self.go_to(each(lambda value: value.to(device), saved["now"]))
        for name, value in saved["attributes"].items():
            setattr(self.env, name, value.to(device) if torch.is_tensor(value) else value)
            self.changed.add(name)
        flaws = [f"'{name}' was not saved" for name in saved.get("unsaved", ())]
        if flaws := flaws + self.attributes.restore(saved.get("own", {}), device):
            raise PartlyRestored("; ".join(flaws))

    def close(self) -> None:
        """A ``TensorEnv`` holds nothing but tensors."""
