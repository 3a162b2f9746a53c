"""Gymnasium's ``SyncVectorEnv`` and ``AsyncVectorEnv``, which are groups of single environments."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ppo_lightning.rollouts import making, statistics
from ppo_lightning.rollouts.environments import CannotSnapshot
from ppo_lightning.rollouts.snapshots.in_place import InPlace
from ppo_lightning.spaces.reading import as_array


class Lossless(gym.Wrapper[Any, Any, Any, Any]):
    """Hands one environment's step to its group in a form that the group cannot spoil.

    A group keeps a final observation without copying it, though the reset may write into the same
    array. And it gives each ``info`` array the type of its first value, which may be the integer 0.
    """

    def __init__(self, env: making.Env, info_keys: Sequence[str]) -> None:
        super().__init__(env)
        self.info_keys = info_keys

    def reset(self, **settings: Any) -> Any:
        observation, info = self.env.reset(**settings)
        return observation, self._in_floats(info)

    def step(self, action: Any) -> Any:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if terminated or truncated:
            observation = making.copied(observation)
        return observation, reward, terminated, truncated, self._in_floats(info)

    def _in_floats(self, info: dict[str, Any]) -> dict[str, Any]:
        info = dict(info)
        for key in self.info_keys:
            if key in info:
                with suppress(TypeError, ValueError):  # the collector names what is no number
                    info[key] = as_array(info[key]).astype(np.float64)
        return info


class Saveable(gym.Wrapper[Any, Any, Any, Any]):
    """Around a copy in another process, where ``AsyncVectorEnv.call`` reaches its methods."""

    #: Set before ``restore_copy``, since ``call`` gives every copy the same arguments.
    given_snapshot: Any = None

    def __init__(self, env: making.Env) -> None:
        super().__init__(env)
        spec: Any = copy.deepcopy(env.unwrapped.spec)  # since a snapshot writes into its own
        self.saver = InPlace(env, remake=partial(gym.make, spec))
        #: Its episode has ended; and it was saved so, which its worker does not know.
        self.has_ended = self.owes_reset = False

    def reset(self, **settings: Any) -> Any:
        self.has_ended = self.owes_reset = False
        return self.env.reset(**settings)

    def step(self, action: Any) -> Any:
        if self.owes_reset:
            observation, info = self.reset()
            return observation, 0.0, False, False, info
        result = self.env.step(action)
        self.has_ended = bool(result[2] or result[3])
        return result

    # Both return what went wrong, since raising it would end the process.
    def snapshot_copy(self) -> Any:
        try:
            return self.saver.snapshot(self.has_ended)
        except CannotSnapshot as reason:
            return reason

    def restore_copy(self) -> CannotSnapshot | None:
        try:
            self.has_ended = self.owes_reset = self.saver.restore(self.given_snapshot)
        except CannotSnapshot as reason:
            return reason
        return None


def is_group(env: Any) -> bool:
    return isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv)


def all_have(env: Any, name: str) -> bool:
    """Whether it is a group, and each of its environments or their wrappers has the attribute."""
    return is_group(env) and all(env.unwrapped.call("has_wrapper_attr", name))


def flaws(env: Any) -> list[str]:
    """Of the wrappers around each environment of a group."""
    group, found = env.unwrapped, []
    if isinstance(group, SyncVectorEnv):
        found += making.flaws(group.envs[0])
    elif all_have(env, "obs_rms") and not _is_frozen(env):
        found.append(statistics.learns_observations("NormalizeObservation"))
    if any(all_have(env, name) for name in statistics.RETURN_MOMENTS):
        found.append(statistics.hides_the_score("NormalizeReward, inside a vector environment,"))
    return found


def _is_frozen(env: Any) -> bool:
    flag = "update_running_mean"
    return all_have(env, flag) and not any(env.unwrapped.call(flag))
