"""Making a ``TensorEnv`` from settings, and checking what its methods give."""

import copy
from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from ppo_lightning.errors import SettingError, require_range
from ppo_lightning.rollouts.making import EnvMaker, naming_failures, with_origins
from ppo_lightning.rollouts.tensor_env import State, TensorEnv
from ppo_lightning.runtime.randomness import drawing_from
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.spaces.tensors import each
from ppo_lightning.storage.recipes import import_object


def make_tensor_env(make: EnvMaker) -> TensorEnv:
    """From a class or a function, or the path of one."""
    source: Any = import_object(make.env_id) if isinstance(make.env_id, str) else make.env_id
    if make.wrappers:
        raise SettingError("wrappers are for Gymnasium; subclass a TensorEnv instead")
    with naming_failures(make):
        env = source(**copy.deepcopy(dict(make.env_kwargs)))
    if not isinstance(env, TensorEnv):
        raise SettingError(
            f"backend=tensor needs a TensorEnv, and '{make.name}' makes none; subclass it, or "
            "choose another backend"
        )
    if env.max_episode_steps is None:
        env.max_episode_steps = make.default_time_limit
    else:
        require_range("max_episode_steps", env.max_episode_steps, 1)
    return env.eval()


def read_spaces(make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
    env = make_tensor_env(make)

    @torch.no_grad()
    def first_observation(seed: int) -> Any:
        with drawing_from(torch.Generator(env.device).manual_seed(seed)):
            return env.observe(env.reset(make.num_envs))

    return with_origins(spaces_of(env, drop, use_masks), first_observation, batched=True)


def spaces_of(env: TensorEnv, drop: Sequence[str] = (), use_masks: bool = True) -> Spaces:
    for name in ("observation_space", "action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise SettingError(f"{type(env).__name__} needs a Gymnasium space as its {name}")
    space = env.observation_space
    masked = use_masks and isinstance(space, gym.spaces.Dict) and MASK in space.spaces
    spaces = Spaces.from_gymnasium(
        space, env.action_space, drop=drop, mask_source="observation" if masked else None
    )
    spaces.require_fixed_sizes("A TensorEnv", "write a gymnasium.Env, or pad it into a Box")
    return spaces


def require_rows(state: State, rows: int) -> None:
    def fits(value: Any) -> None:
        if not isinstance(value, Tensor) or value.shape[:1] != (rows,):
            raise ValueError(
                f"the state must hold only tensors with {rows} rows, and holds {_form(value)}"
            )

    each(fits, state)


def require_alike(stepped: State, fresh: State) -> None:
    """Or choosing between the two would broadcast or round."""
    if each(_form, stepped) != each(_form, fresh):
        raise ValueError(
            f"step gave the state {each(_form, stepped)}, and reset gave {each(_form, fresh)}; "
            "give both the same keys, shapes and types"
        )


def _form(value: Any) -> Any:
    return (list(value.shape), value.dtype) if torch.is_tensor(value) else type(value)
