"""Batched simulators with conventions of their own, as Gymnasium's vector environments."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts.infos import by_key
from ppo_lightning.rollouts.making import takes
from ppo_lightning.spaces.tensors import each


class Adapter(VectorEnv, gym.Env):  # type: ignore[misc]
    """Passes everything on. It is of both classes, so that either kind of wrapper accepts it."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.num_envs = find(env, "num_envs")
        self.single_observation_space = find(env, "single_observation_space")
        self.single_action_space = find(env, "single_action_space")
        self.metadata = dict(find(env, "metadata", {}))
        self.render_mode = find(env, "render_mode")

    @cached_property
    def observation_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @cached_property
    def action_space(self) -> gym.Space[Any]:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @property
    def unwrapped(self) -> Any:
        return self.env.unwrapped

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(layer_with(self, name) or self.unwrapped, name)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        return self.env.reset(seed=seed, **({"options": options} if options else {}))

    def step(self, actions: Any) -> Any:
        return self.env.step(actions)

    def render(self) -> Any:
        return self.env.render()

    def close(self, **kwargs: Any) -> None:
        self.env.close()

    def __del__(self) -> None:
        """Some releases of Gymnasium would close the simulator here."""


class Lab(Adapter):
    """Isaac Lab, and mjlab, which follows it. Their ``cfg`` decides how an episode ends."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.single_observation_space = _as_gymnasium(self.single_observation_space)
        self.single_action_space = _as_gymnasium(self.single_action_space)
        config = env.unwrapped.cfg
        #: Set during each step, so that it gives the final observations.
        self.settings: dict[str, bool] = {}
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        if hasattr(config, "compute_final_obs"):
            self.settings["compute_final_obs"] = True
        elif hasattr(config, "auto_reset") and takes(env.reset, "env_ids"):
            self.settings["auto_reset"] = False
            self.metadata["autoreset_mode"] = AutoresetMode.DISABLED

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        if options and "reset_mask" in options:
            return self.env.reset(env_ids=self._tensor(options["reset_mask"]).nonzero()[:, 0])
        return super().reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        config = self.unwrapped.cfg
        # A Discrete action is a column.
        actions = each(lambda v: v[:, None] if v.ndim == 1 else v, each(self._tensor, actions))
        with ExitStack() as stack:
            for name, value in self.settings.items():
                stack.enter_context(setting(config, name, value))
            observation, reward, terminated, truncated, extras = self.env.step(actions)
        if getattr(config, "is_finite_horizon", False):  # nothing lies beyond the time limit
            terminated, truncated = terminated | truncated, torch.zeros_like(truncated)
        return observation, reward, terminated, truncated, extras

    def _tensor(self, values: Any) -> torch.Tensor:
        """Gymnasium's wrappers make arrays of what they pass on."""
        if torch.is_tensor(values):
            return values
        return torch.as_tensor(values, device=self.unwrapped.device)


class SuperSuit(Adapter):
    """Its spaces are one row's, and its ``info`` is a list."""

    def __init__(self, env: Any) -> None:
        super().__init__(env)
        self.single_observation_space = env.observation_space
        self.single_action_space = env.action_space
        self.metadata["autoreset_mode"] = AutoresetMode.SAME_STEP
        #: SuperSuit writes these over those of an episode's last step.
        self.reported_at_reset: set[str] = set()

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        observation, infos = super().reset(seed=seed, options=options)
        if not isinstance(infos, list):
            raise SettingError(
                f"{type(self.unwrapped).__name__} is a VectorEnv, so give it a "
                "single_observation_space and a single_action_space"
            )
        # With several processes there is a list from each.
        rows = [row for part in infos for row in (part if isinstance(part, list) else [part])]
        self.reported_at_reset = {key for row in rows for key in row}
        return observation, by_key(rows)

    def step(self, actions: Any) -> Any:
        *result, infos = self.env.step(actions)
        info = by_key(infos)
        if "terminal_observation" in info:
            info["final_obs"] = info["terminal_observation"]
        return *result, info


def is_lab(env: Any) -> bool:
    simulator = None if isinstance(env, type | VectorEnv) else getattr(env, "unwrapped", None)
    return bool(getattr(simulator, "is_vector_env", False)) and hasattr(simulator, "cfg")


def is_isaac_lab(env: Any) -> bool:
    return is_lab(env.unwrapped) and isinstance(env.unwrapped, gym.Env)


def adapted(env: Any) -> Any:
    if is_lab(env):
        return Lab(env)
    if not isinstance(env, VectorEnv):
        return Adapter(env)
    return SuperSuit(env) if find(env, "single_observation_space") is None else env


def _as_gymnasium(space: Any) -> Any:
    """mjlab has a ``Dict`` and a ``Box`` of its own."""
    if isinstance(space, gym.Space):
        return space
    if isinstance(getattr(space, "spaces", None), Mapping):
        return gym.spaces.Dict([(key, _as_gymnasium(part)) for key, part in space.spaces.items()])
    low, high = (np.full(space.shape, bound, space.dtype) for bound in (space.low, space.high))
    return gym.spaces.Box(low, high, dtype=low.dtype.type)


@contextmanager
def setting(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Change an attribute for a moment, so that the user's object stays as they made it."""
    before = getattr(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def wrappers_of(env: Any) -> list[Any]:
    """From the outermost to the innermost."""
    found = []
    while isinstance(env, VectorWrapper | gym.Wrapper | Adapter):
        found.append(env)
        env = env.env
    return found


def layer_with(env: Any, name: str) -> Any:
    """The outermost wrapper that has this attribute, or else the simulator, or None."""
    wrappers = wrappers_of(env)
    inner = wrappers[-1].env if wrappers else env
    # ManiSkill's vector environment holds the simulator without being a wrapper.
    layers = [*wrappers, inner, inner.unwrapped]
    return next((layer for layer in layers if hasattr(layer, name)), None)


def find(env: Any, name: str, default: Any = None) -> Any:
    return getattr(layer_with(env, name), name, default)
