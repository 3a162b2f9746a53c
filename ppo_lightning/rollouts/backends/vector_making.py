"""Making a vector environment from settings, and finding out what it offers."""

import copy
import importlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorWrapper

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts import making, statistics
from ppo_lightning.rollouts.backends import vector_groups as groups
from ppo_lightning.rollouts.backends.vector_adapters import (
    Adapter,
    adapted,
    find,
    is_lab,
    layer_with,
    wrappers_of,
)
from ppo_lightning.rollouts.backends.vector_ale import unclipped_twin
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.spaces import MASK, MaskSource, Spaces
from ppo_lightning.spaces.tensors import as_tensor


class Scorekeeper(VectorWrapper):
    """Sits under the wrappers that change rewards for training, to see the raw ones."""

    earned: Any = 0

    def reset(self, **settings: Any) -> Any:
        self.earned = 0
        return self.env.reset(**settings)

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.earned = self.earned + as_tensor(result[1])
        return result

    def take_raw_reward(self) -> Any:
        earned, self.earned = self.earned, 0
        return earned


def is_vector(env: Any) -> bool:
    """Some simulators are batched, although their class is ``gymnasium.Env`` or their own."""
    if isinstance(env, gym.vector.VectorEnv) or is_lab(env):
        return True
    names = ("num_envs", "single_observation_space", "single_action_space")
    return isinstance(env, gym.Env) and all(layer_with(env, name) is not None for name in names)


def sized_vector(make: EnvMaker) -> Any:
    """The one that trains."""
    env = make.spare.pop() if make.spare else make_vector(make, make.num_envs, make.info_keys)
    if (size := find(env, "num_envs")) != make.num_envs:
        raise SettingError(f"'{make.name}' is a batch of {size}; set num_envs to that")
    return env


def make_vector(make: EnvMaker, num_envs: int, info_keys: Sequence[str] = ()) -> Any:
    """From an id or a function, or the environment itself; then inside the wrappers."""
    with making.naming_failures(make):
        env = make.env_id if is_vector(make.env_id) else _make(make, num_envs, info_keys)
        if not is_vector(env):
            raise SettingError(
                f"{make.name} returned a {type(env).__name__}, and backend=vector needs a "
                "VectorEnv; return one, or use backend=sync for a single environment"
            )
        if getattr(env.unwrapped, "batch_size", find(env, "num_envs")) != find(env, "num_envs"):
            raise SettingError("each step must give all environments; leave out batch_size")
        takes_either = not isinstance(env, gym.vector.VectorEnv)
        base = (VectorWrapper, gym.Wrapper) if takes_either else VectorWrapper
        env = _keeping_score(adapted(env), bool(make.wrappers))
        for wrapper in make.wrappers:
            env = Adapter(env) if takes_either else env
            env = making.wrap(env, wrapper, "gymnasium.wrappers.vector", base)
    return env


def _make(make: EnvMaker, num_envs: int, info_keys: Sequence[str]) -> Any:
    source, kwargs = make.env_id, copy.deepcopy(dict(make.env_kwargs))
    if not isinstance(source, str):
        sized = making.takes(source, "num_envs")
        return source(**({"num_envs": num_envs} if sized else {}) | kwargs)
    if making.is_atari(source):
        making.load_atari()
    if kwargs.get("vectorization_mode") in ("async", gym.VectorizeMode.ASYNC):
        lossless = partial(groups.Lossless, info_keys=info_keys)
        kwargs["wrappers"] = [*(kwargs.get("wrappers") or ()), lossless, groups.Saveable]
    module, _, source = source.rpartition(":")
    if module:
        importlib.import_module(module)
    return gym.make_vec(source, num_envs, **kwargs)


def _keeping_score(env: Any, will_be_wrapped: bool) -> Any:
    if (twin := unclipped_twin(env)) is not None:
        return gym.wrappers.vector.TransformReward(Scorekeeper(twin), np.sign)
    scaler = statistics.reward_scaler(wrappers_of(env))
    if scaler is None or not isinstance(scaler, VectorWrapper):
        return Scorekeeper(env) if will_be_wrapped else env
    if not isinstance(scaler.env, Scorekeeper):
        scaler.env = Scorekeeper(scaler.env)
    return env


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """Attributes come first, since environments may share one dict of metadata."""
    if find(env, "auto_reset") is True:  # ManiSkill's word for it
        return AutoresetMode.SAME_STEP
    if find(env, "auto_reset") is False:
        raise SettingError("this simulator has to reset by itself; make it with auto_reset=True")
    mode = find(env, "autoreset_mode") or env.metadata.get("autoreset_mode")
    return mode and AutoresetMode(mode)


def flaws(env: Any) -> list[str]:
    return statistics.flaws(wrappers_of(env), partial(making.probe, env)) + groups.flaws(env)


def spaces_of(env: Any, drop: Sequence[str], use_masks: bool) -> Spaces:
    declared = find(env, "single_observation_space"), find(env, "single_action_space")
    spaces = Spaces.from_gymnasium(*declared, drop=drop)
    spaces.require_fixed_sizes("A vector environment", "use backend=sync or backend=async")
    source = _mask_source(env, declared[0]) if use_masks and spaces.mask_size else None
    spaces = Spaces.from_gymnasium(*declared, drop=drop, mask_source=source)
    return making.with_origins(spaces, lambda seed: making.probe(env, seed)[0], batched=True)


def _mask_source(env: Any, observation_space: gym.Space[Any]) -> MaskSource | None:
    if isinstance(observation_space, gym.spaces.Dict) and MASK in observation_space.spaces:
        return "observation"
    if MASK in making.probe(env, 0)[1]:
        return "info"
    if layer_with(env, "action_masks") is not None or groups.all_have(env, "action_masks"):
        return "method"
    return None


def masks_by_method(env: Any, spaces: Spaces) -> Any:
    if method := find(env, "action_masks"):
        return method()
    return np.stack([spaces.flatten_mask(mask) for mask in env.unwrapped.call("action_masks")])
