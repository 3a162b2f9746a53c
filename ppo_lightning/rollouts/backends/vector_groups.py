"""Gymnasium's ``SyncVectorEnv`` and ``AsyncVectorEnv``, which are groups of single environments."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from ppo_lightning.rollouts import making, statistics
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
