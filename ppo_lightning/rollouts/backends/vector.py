"""Gymnasium's vector environments, and simulators that look like them, in any autoreset mode."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch import Tensor

from ppo_lightning.errors import warn
from ppo_lightning.rollouts.backends import vector_making as making
from ppo_lightning.rollouts.batched import attributes, values
from ppo_lightning.rollouts.batched.stepping import Batched
from ppo_lightning.rollouts.batched.values import Tensors, choose, each
from ppo_lightning.rollouts.environments import no_attribute, one_each
from ppo_lightning.rollouts.making import first_step
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.spaces.reading import reader

FINAL_KEYS = ("final_obs", "final_observation")
Info = Mapping[str, Any]


class Vector(Batched):
    """With next-step resets, the step after an ending only resets. It is filler, and not valid."""

    kind = "vector environments"

    def __init__(
        self, env: Any, spaces: Spaces, info_keys: Sequence[str] = (), owned: bool = True
    ) -> None:
        self.env, self.spaces, self.info_keys, self.owned = env, spaces, info_keys, owned
        self.num_envs = making.find(env, "num_envs")
        self.mode = making.autoreset_mode(env)
        self.keeper = making.layer_with(env, "take_raw_reward")
        self.readers = {entry.name: reader(entry) for entry in spaces.observation}
        self.told = False

    def reset(self, seed: int) -> None:
        observation, info = first_step(self.env, seed)
        self.observation, self.mask = self._observe(observation, info)
        values.check_first(self.spaces, observation, self._given_mask(observation, info))
        self.takes_tensors = torch.is_tensor(self.spaces.observation[0].pick(observation))
        device = next(iter(self.observation.values())).device
        self.is_init = torch.ones(self.num_envs, dtype=torch.bool, device=device)
        self.filler, self.approximated = ~self.is_init, ~self.is_init
        if self.mode is None:
            self.mode = making.assumed_mode(self.takes_tensors)

    def step(self, actions: Tensors) -> dict[str, Any]:
        sent = values.nest_actions(self.spaces, actions)
        sent = sent if self.takes_tensors else each(Tensor.numpy, sent)
        observation, reward, terminated, truncated, info = self.env.step(sent)
        step: dict[str, Any] = {
            "reward": self._per_row("the reward", reward, torch.float32),
            "terminated": self._per_row("terminated", terminated, torch.bool),
        }
        done = step["done"] = step["terminated"] | self._per_row("truncated", truncated, torch.bool)
        if self.keeper is not None:
            raw = self.keeper.take_raw_reward()
            step["raw_reward"] = self._per_row("the reward", raw, torch.float32)
        before, (self.observation, self.mask) = self.observation, self._observe(observation, info)
        step["next_observation"], step["info"] = self.observation, self._reported(info)
        self.is_init = done
        if self.mode is AutoresetMode.NEXT_STEP:
            self._leave_out_filler(step, before)
        elif self.mode is AutoresetMode.SAME_STEP:
            self._recover_endings(step, before, info)
        elif done.any():
            self._reset_rows(done)
        return step

    def _leave_out_filler(self, step: dict[str, Any], before: Tensors) -> None:
        valid = step["valid"] = ~self.filler
        for key in step.keys() & {"reward", "raw_reward", "terminated", "done"}:
            step[key] = step[key].masked_fill(self.filler, 0)
        step["info"] = choose(valid, step["info"], self.blank(step["info"]))
        self.is_init, self.filler = step["done"] | self.filler, step["done"]
        # The agent acts on filler too, where a final observation need not allow any action.
        if self.mask is not None:
            self.mask = self.mask | self.filler[:, None]
        self.observation = dict(self.observation)
        for name in (entry.name for entry in self.spaces.observation if entry.categorical):
            self.observation[name] = choose(self.filler, before[name], self.observation[name])

    def _recover_endings(self, step: dict[str, Any], before: Tensors, info: Info) -> None:
        """The simulator has reset already, and left the episode's end in ``info``."""
        done = step["done"]
        final = next((info[key] for key in FINAL_KEYS if info.get(key) is not None), None)
        if final is None:
            self.approximated = self.approximated | done
            ended = before
        elif isinstance(final, list) or getattr(final, "dtype", None) == np.dtype(object):
            ended = each(torch.clone, before)
            for row in done.nonzero().flatten().tolist():
                for name, read in self.readers.items() if final[row] is not None else ():
                    ended[name][row] = torch.as_tensor(read(final[row]))
        else:
            ended = values.read_observation(self.spaces, final, self.num_envs)
        step["next_observation"] = choose(done, ended, self.observation)
        if "final_info" in info:
            last, now = self._reported(info["final_info"]), step["info"]
            blank = self.blank(last | now)
            step["info"] = choose(done, blank | last, blank | now)

    def _reset_rows(self, done: Tensor) -> None:
        rows = done.clone() if self.takes_tensors else done.numpy().copy()
        observation, mask = self._observe(*self.env.reset(options={"reset_mask": rows}))
        self.observation = choose(done, observation, self.observation)
        self.mask = None if mask is None else choose(done, mask, self.mask)

    def _observe(self, observation: Any, info: Info) -> tuple[Tensors, Tensor | None]:
        mask = self._given_mask(observation, info)
        return (
            values.read_observation(self.spaces, observation, self.num_envs),
            None if mask is None else values.read_mask(self.spaces, mask, self.num_envs),
        )

    def _given_mask(self, observation: Any, info: Info) -> Any:
        source = self.spaces.mask_source
        if source == "method":
            return making.masks_by_method(self.env, self.spaces)
        return source and (info if source == "info" else observation)[MASK]

    def _per_row(self, name: str, value: Any, dtype: torch.dtype) -> Tensor:
        return values.per_row(name, value, self.num_envs, dtype).to(self.is_init.device)

    def _reported(self, info: Info) -> Tensors:
        reported = {}
        for key in (key for key in self.info_keys if key in info):
            value = _numbers(key, info[key]).to(self.is_init.device)
            value = value if value.ndim else value.expand(self.num_envs)
            if f"_{key}" in info:
                given = self._per_row(f"info['_{key}']", info[f"_{key}"], torch.bool)
                value = choose(given, value, self.blank({key: value})[key])
            reported[key] = value
        return reported

    def after_rollout(self) -> None:
        if self.mode is AutoresetMode.SAME_STEP and not self.told and self.approximated.any():
            self.told = True
            warn(
                "The simulator gives no final observation, so an episode that meets its time limit "
                "is bootstrapped from the observation one step earlier."
            )

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        owner = self._owner(name)
        if owner is None:
            return list(self.env.unwrapped.call(name, *args, **kwargs))
        return attributes.call(owner, self.num_envs, name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        owner = self._owner(name)
        if owner is None:
            self.env.unwrapped.set_attr(name, one_each(values, self.num_envs))
        else:
            attributes.set_attr(owner, self.num_envs, name, values)

    def _owner(self, name: str) -> Any:
        """None where single environments have the attribute."""
        inner = self.env.unwrapped
        is_group = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        if is_group and all(inner.call("has_wrapper_attr", name)):
            return None
        if (owner := making.layer_with(self.env, name)) is None:
            raise no_attribute(name)
        return owner

    def close(self) -> None:
        if self.owned:
            self.env.close()


def _numbers(key: str, value: Any) -> Tensor:
    try:
        if isinstance(value, np.ndarray) and value.dtype == object:  # None where not reported
            blank = np.nan * np.asarray(next(row for row in value if row is not None), float)
            value = [blank if row is None else row for row in value]
        return values.as_tensor(value).float()
    except (TypeError, ValueError) as error:
        raise ValueError(f"info['{key}'] must be numbers of one shape") from error
