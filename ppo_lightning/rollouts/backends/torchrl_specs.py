"""Making a TorchRL environment, and reading its specs as spaces."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces as gym
from torchrl import data
from torchrl.envs import EnvBase, GymWrapper

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.making import EnvMaker, is_path, naming_failures
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.storage.recipes import import_object


def make_torchrl_env(make: EnvMaker, row: int = 0) -> EnvBase:
    """From a function, the path of one or of a class, or a Gymnasium id."""
    source = make.env_id
    if isinstance(source, str):
        if not is_path(source):
            return GymWrapper(make(row), categorical_action_encoding=True)
        source = import_object(source)
    if make.wrappers:
        raise SettingError(
            "wrappers are for Gymnasium; give a TorchRL environment its own transforms"
        )
    with naming_failures(make):
        env = source(**make.arguments(source, row))
    if not isinstance(env, EnvBase) or len(env.batch_size) > 1:
        raise SettingError(
            f"'{make.name}' must make a TorchRL EnvBase with at most one batch dimension"
        )
    return env


def read_spaces(make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
    """Both spaces are ``Dict``s under TorchRL's keys, unless they hold only the usual key."""
    env = make_torchrl_env(make)
    try:
        observation: Any = as_space(env.full_observation_spec_unbatched)
        action: Any = as_space(env.full_action_spec_unbatched)
    finally:
        env.close(raise_if_closed=False)
    masked = use_masks and MASK in observation.spaces
    return Spaces.from_gymnasium(
        observation["observation"] if list(observation) == ["observation"] else observation,
        action["action"] if list(action) == ["action"] else action,
        drop=drop,
        mask_source="observation" if masked else None,
    )


def as_space(spec: Any) -> gym.Space[Any]:
    if isinstance(spec, data.Composite):
        return gym.Dict({key: as_space(inner) for key, inner in spec.items() if inner is not None})
    shape = tuple(spec.shape)
    if isinstance(spec, data.Binary):
        return gym.MultiBinary(shape or 1)
    if isinstance(spec, data.MultiCategorical):
        return gym.MultiDiscrete(np.broadcast_to(spec.nvec.cpu().numpy(), shape))
    if isinstance(spec, data.Categorical):
        return gym.MultiDiscrete(np.full(shape, spec.n)) if shape else gym.Discrete(spec.n)
    if type(spec) is data.OneHot and len(shape) == 1:
        return gym.Discrete(spec.n)
    if isinstance(spec, data.Bounded):
        low, high = (
            bound.expand(shape).cpu().numpy() for bound in (spec.space.low, spec.space.high)
        )
        return gym.Box(low, high, shape, low.dtype.type)
    if isinstance(spec, data.Unbounded):
        return gym.Box(-np.inf, np.inf, shape)
    return gym.Text(1)  # refused by name, unless it is dropped
