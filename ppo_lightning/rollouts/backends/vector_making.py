"""Making a vector environment from settings, and finding out which conventions it follows."""

import copy
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper

from ppo_lightning.errors import SettingError, warn
from ppo_lightning.rollouts import making
from ppo_lightning.rollouts.making import EnvMaker
from ppo_lightning.spaces import MASK, MaskSource, Spaces


class Scorekeeper(VectorWrapper):
    """Sits under the configured wrappers, to see the rewards that they change."""

    earned: Any = 0

    def step(self, actions: Any) -> Any:
        result = self.env.step(actions)
        self.earned = self.earned + result[1]
        return result

    def take_raw_reward(self) -> Any:
        earned, self.earned = self.earned, 0
        return earned


def is_vector(env: Any) -> bool:
    """Isaac Lab's environments are batched, although their class is ``gymnasium.Env``."""
    names = ("num_envs", "single_observation_space", "single_action_space")
    return isinstance(env, gym.vector.VectorEnv) or (
        isinstance(env, gym.Env) and all(layer_with(env, name) is not None for name in names)
    )


def make_vector(make: EnvMaker, num_envs: int) -> Any:
    """From an id or a function, or the environment itself; then inside the wrappers."""
    with making.naming_failures(make):
        env = make.env_id if is_vector(make.env_id) else _make(make, num_envs)
        if not is_vector(env):
            raise SettingError(
                f"{make.name} returned a {type(env).__name__}, and backend=vector needs a VectorEnv"
            )
        if getattr(env.unwrapped, "batch_size", find(env, "num_envs")) != find(env, "num_envs"):
            raise SettingError("each step must give all environments; leave out batch_size")
        if make.wrappers:
            env = Scorekeeper(env)
        for wrapper in make.wrappers:
            env = making.wrap(env, wrapper, "gymnasium.wrappers.vector", VectorWrapper)
    return env


def _make(make: EnvMaker, num_envs: int) -> Any:
    source, kwargs = make.env_id, copy.deepcopy(dict(make.env_kwargs))
    if not isinstance(source, str):
        sized = making.takes(source, "num_envs")
        return source(**({"num_envs": num_envs} if sized else {}) | kwargs)
    if making.is_atari(source):
        making.load_atari()
        _check_atari(kwargs)
    module, _, source = source.rpartition(":")
    if module:
        importlib.import_module(module)
    return gym.make_vec(source, num_envs, **kwargs)


def _check_atari(kwargs: dict[str, Any]) -> None:
    if kwargs.get("vectorization_mode", "vector_entry_point") != "vector_entry_point":
        return
    if kwargs.get("life_loss_info"):
        raise SettingError("life_loss_info reports endings that no reset follows; leave it out")
    if kwargs.get("reward_clipping", True) or kwargs.get("episodic_life"):
        warn(
            "episode/return is not the game's score unless ALE's reward_clipping and episodic_life "
            "are false. The transform ClipRewards clips for training alone."
        )


def layers(env: Any) -> Iterator[Any]:
    """From the outermost wrapper to the simulator."""
    yield env
    while isinstance(env, VectorWrapper | gym.Wrapper):
        env = env.env
        yield env
    yield env.unwrapped  # ManiSkill's vector environment holds one without being a wrapper


def layer_with(env: Any, name: str) -> Any:
    return next((layer for layer in layers(env) if hasattr(layer, name)), None)


def find(env: Any, name: str, default: Any = None) -> Any:
    return getattr(layer_with(env, name), name, default)


def autoreset_mode(env: Any) -> AutoresetMode | None:
    """Attributes come first, since environments may share one dict of metadata."""
    if find(env, "auto_reset") is True:  # ManiSkill's word for it
        return AutoresetMode.SAME_STEP
    if find(env, "auto_reset") is False:
        raise SettingError("this simulator has to reset by itself; make it with auto_reset=True")
    mode = find(env, "autoreset_mode") or env.metadata.get("autoreset_mode")
    return mode and AutoresetMode(mode)


def assumed_mode(gives_tensors: bool) -> AutoresetMode:
    """Simulators written in tensors reset in the same step, and often do not declare it."""
    if gives_tensors:
        return AutoresetMode.SAME_STEP
    warn(
        'The vector environment has no metadata["autoreset_mode"], so it is taken to reset on the '
        "step after an ending, as is Gymnasium's default."
    )
    return AutoresetMode.NEXT_STEP


def spaces_of(env: Any, drop: Sequence[str], use_masks: bool) -> Spaces:
    declared = find(env, "single_observation_space"), find(env, "single_action_space")
    spaces = Spaces.from_gymnasium(*declared, drop=drop)
    source = _mask_source(env, declared[0]) if use_masks and spaces.mask_size else None
    return Spaces.from_gymnasium(*declared, drop=drop, mask_source=source)


def _mask_source(env: Any, observation_space: gym.Space[Any]) -> MaskSource | None:
    if isinstance(observation_space, gym.spaces.Dict) and MASK in observation_space.spaces:
        return "observation"
    if MASK in making.probe(env, 0)[1]:
        return "info"
    inner = env.unwrapped
    if layer_with(env, "action_masks") is not None or (
        isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        and all(inner.call("has_wrapper_attr", "action_masks"))
    ):
        return "method"
    return None


def masks_by_method(env: Any, spaces: Spaces) -> Any:
    if method := find(env, "action_masks"):
        return method()
    return np.stack([spaces.flatten_mask(mask) for mask in env.unwrapped.call("action_masks")])
