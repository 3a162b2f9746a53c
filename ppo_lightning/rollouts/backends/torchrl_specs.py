"""Making a TorchRL environment, and reading its specs as spaces."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gymnasium import Wrapper
from gymnasium import spaces as gym
from torchrl import data
from torchrl.envs import (
    EnvBase,
    GymWrapper,
    ObservationNorm,
    ParallelEnv,
    SerialEnv,
    VecNorm,
    VecNormV2,
)

from ppo_lightning.errors import SettingError
from ppo_lightning.rollouts import making, statistics
from ppo_lightning.rollouts.making import EnvMaker, Scorekeeper, is_path, naming_failures
from ppo_lightning.runtime import randomness
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.storage.recipes import import_object


class Reporter(Wrapper[Any, Any, Any, Any]):
    """Keeps what TorchRL drops of a Gymnasium environment's latest step."""

    def __init__(self, env: making.Env, info_keys: Sequence[str]) -> None:
        super().__init__(env)
        self.keeper = making.find_wrapper(env, Scorekeeper)
        self.info_keys = info_keys
        self.info: dict[str, Any] = {}
        self.score, self.game = 0.0, 0

    def step(self, action: Any) -> Any:
        *result, info = self.env.step(action)
        self.info = {key: making.copied(info[key]) for key in self.info_keys if key in info}
        if self.keeper is not None:
            self.score, self.game = self.keeper.score, self.keeper.games
        return *result, info

    def is_game_over(self) -> bool:
        """Once an ending has been followed by its reset."""
        return bool(self.keeper.games != self.game)


def is_gymnasium_id(make: EnvMaker) -> bool:
    return isinstance(make.env_id, str) and not is_path(make.env_id)


def from_gymnasium(env: making.Env) -> EnvBase:
    return GymWrapper(env, categorical_action_encoding=True)


def make_torchrl_env(make: EnvMaker, row: int = 0) -> EnvBase:
    """From a function, the path of one or of a class, or a Gymnasium id."""
    if is_gymnasium_id(make):
        return from_gymnasium(make(row))
    source = import_object(make.env_id) if isinstance(make.env_id, str) else make.env_id
    if make.wrappers:
        raise SettingError(
            "wrappers are for Gymnasium; give a TorchRL environment its own transforms"
        )
    with naming_failures(make):
        env = source(**make.arguments(source, row))
    if not isinstance(env, EnvBase) or len(env.batch_size) > 1:
        raise SettingError(
            f"'{make.name}' must make a TorchRL EnvBase with at most one batch dimension; "
            "flatten its batch, or choose another backend"
        )
    return env


def _require_fixed_sizes(env: making.Env) -> None:
    try:
        spaces = Spaces.from_gymnasium(env.observation_space, env.action_space)
    except SettingError:  # TorchRL may yet make something of them
        return
    if spaces.sets:
        env.close()
        spaces.require_fixed_sizes("backend=torchrl", "use backend=sync or backend=async")


def read_spaces(make: EnvMaker, drop: Sequence[str], use_masks: bool) -> Spaces:
    """Both spaces are ``Dict``s under TorchRL's keys, unless they hold only the usual key."""
    single = make() if is_gymnasium_id(make) else None
    if single is not None:
        _require_fixed_sizes(single)
    env = make_torchrl_env(make) if single is None else from_gymnasium(single)
    try:
        observation: Any = as_space(env.full_observation_spec_unbatched)
        action: Any = as_space(env.full_action_spec_unbatched)
        masked = use_masks and MASK in observation.spaces
        spaces = Spaces.from_gymnasium(
            observation["observation"] if list(observation) == ["observation"] else observation,
            action["action"] if list(action) == ["action"] else action,
            drop=drop,
            mask_source="observation" if masked else None,
        )
        with randomness.undisturbed():
            if single is None:
                make.flaws.extend(flaws(env, lambda: make_torchrl_env(make)))
            else:
                make.flaws.extend(making.flaws(single))
                if use_masks and spaces.mask_size and not masked and making.find_mask(single)[0]:
                    make.flaws.append(
                        f"TorchRL drops the action mask of '{make.name}'; use backend=sync, or "
                        "set use_masks=false"
                    )
        return _with_origins(spaces, env)
    finally:
        env.close(raise_if_closed=False)


def _with_origins(spaces: Spaces, env: EnvBase) -> Spaces:
    """An unbounded spec reads as float32, unless it holds more digits and needs them."""

    def first_observation(seed: int) -> Any:
        env.set_seed(seed)
        first = env.reset()
        return first if spaces.observation[0].path else first["observation"]

    def widened(entry: Entry) -> Entry:
        spec = env.full_observation_spec[entry.path or entry.name]
        if entry.dtype != np.float32 or spec.dtype not in (torch.float64, torch.int64):
            return entry
        return replace(entry, low=entry.low.astype(float), high=entry.high.astype(float))

    wide = replace(spaces, observation=tuple(map(widened, spaces.observation)))
    found = making.with_origins(wide, first_observation, batched=bool(env.batch_size))
    pairs = zip(spaces.observation, found.observation, strict=True)
    return replace(
        spaces, observation=tuple(old if new.origin is None else new for old, new in pairs)
    )


def flaws(env: EnvBase, make_another: Callable[[], EnvBase]) -> list[str]:
    """Of the transforms that learn statistics: as they run, or anew in each copy that is made."""
    parts, found = _parts(env), []
    for part in parts:
        if isinstance(part, VecNorm | VecNormV2) and not part.frozen:
            reads = {key if isinstance(key, str) else key[-1] for key in part.in_keys}
            if reads == {"reward"}:
                found.append(statistics.hides_the_score(type(part).__name__))
            else:
                found.append(statistics.learns_observations(type(part).__name__))
    if _fixed_moments(parts):
        other = make_another()
        if _fixed_moments(_parts(other)) != _fixed_moments(parts):
            found.append(statistics.learns_observations("ObservationNorm.init_stats"))
        other.close(raise_if_closed=False)
    return found


def _parts(env: EnvBase) -> list[Any]:
    """Its transforms, and those of one of the copies that a batch of environments runs."""
    parts = list(env.modules())
    for batch in [part for part in parts if isinstance(part, SerialEnv | ParallelEnv)]:
        copy = batch.create_env_fn[0](**batch.create_env_kwargs[0])
        parts += _parts(copy)
        copy.close(raise_if_closed=False)
    return parts


def _fixed_moments(parts: list[Any]) -> list[Any]:
    norms = [part for part in parts if isinstance(part, ObservationNorm) and part.initialized]
    return [[norm.loc.tolist(), norm.scale.tolist()] for norm in norms]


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
