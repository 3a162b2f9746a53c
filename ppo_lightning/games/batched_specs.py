"""Making a batch of TorchRL's multi-agent games, and reading its specs as spaces."""

import math
from collections.abc import Callable
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict, Space
from tensordict import LazyStackedTensorDict
from torchrl import data
from torchrl.envs import EnvBase, SerialEnv

from ppo_lightning.errors import SettingError
from ppo_lightning.games.making import Declared, TeamPatterns, spaces_of, with_origins
from ppo_lightning.rollouts.backends.torchrl_specs import as_space
from ppo_lightning.spaces import MASK, Spaces, Team
from ppo_lightning.spaces.teams import joined, with_identity


def side_by_side(first: EnvBase, make: Callable[[int], Any], games: int) -> EnvBase:
    """Copies of a game that is no batch by itself, such as TorchRL's ``PettingZooEnv``."""
    # A SerialEnv closes the copies that it reads specs from, so it has to make its own.
    first.close(raise_if_closed=False)
    with closing(make(0)) as second:
        if second is first:
            raise SettingError("env_id gave the same game twice; make a new one in each call")
    makers = [partial(make, number) for number in range(games)]
    # Its buffers would hold False for a "done" or "terminated" that a copy leaves implied.
    return SerialEnv(games, makers, use_buffers=False)


def groups_of(env: Any) -> dict[str, list[Any]]:
    """Each group's agents. A ``SerialEnv`` or a ``ParallelEnv`` asks its copies, once they run."""
    if env.is_closed and hasattr(env, "start"):
        env.start()
    groups = getattr(env, "group_map", None)
    if len(env.batch_size) != 1 or not groups:
        raise SettingError(
            "a TorchRL game needs a group_map of its agents, and at most one batch dimension; one "
            "with a single agent needs GymRollouts with backend=torchrl"
        )
    return dict(groups[0] if isinstance(groups, list) else groups)


def read_spaces(env: Any, teams: TeamPatterns, use_state: bool, use_masks: bool) -> Spaces:
    groups, declared = groups_of(env), {}
    observed = env.full_observation_spec_unbatched
    for group, agents in groups.items():
        if -1 in env.full_action_spec[group, "action"].shape:
            raise SettingError(
                f"the agents of the group '{group}' take actions of different shapes; give the "
                "game a group_map with a group for each shape"
            )
        masked = use_masks and MASK in observed[group].keys()
        for index, agent in enumerate(agents):
            declared[agent] = Declared(
                _observed_space(spec_of(env.full_observation_spec[group, "observation"], index)),
                as_space(spec_of(env.full_action_spec[group, "action"], index)),
                "info" if masked else None,  # beside the observation, and not inside it
            )
    spaces = spaces_of(declared, teams, _state_space(observed, groups) if use_state else None)
    return joined([with_origins(t, partial(_first_seen, env, groups, t)) for t in spaces.teams])


def spec_of(of_group: Any, at: int) -> Any:
    """One agent's, in one game. TorchRL's unbatched specs keep the batch if agents differ."""
    return of_group[:, at][0]


def decoded(spec: Any, value: Any) -> Any:
    """TorchRL gives a ``Discrete`` observation one-hot."""
    if isinstance(spec, data.Composite):
        return {key: decoded(inner, value[key]) for key, inner in spec.items()}
    return value.long().argmax(-1) if type(spec) is data.OneHot else value


def observation_of(step: Any, group: str, at: int) -> Any:
    """Where a group's agents observe different shapes, there is no one tensor for them all."""
    own = step[group]
    if isinstance(own, LazyStackedTensorDict):
        return own[:, at]["observation"]
    return own["observation"][:, at]


def state_of(step: Any, groups: dict[str, list[Any]]) -> Any:
    """The game's own, or else all that its agents observe, side by side."""
    if "state" in step.keys():
        return step["state"]
    seen = [step[group, "observation"].flatten(1).float() for group in groups]
    return torch.cat(seen, 1).nan_to_num(0, 0, 0)  # an agent that is in play is checked in its row


def _first_seen(env: Any, groups: dict[str, list[Any]], team: Team, seed: int) -> Any:
    env.set_seed(seed)
    step, name = env.reset(), team.agents[seed % len(team.agents)]
    places = {str(a): (g, at) for g, agents in groups.items() for at, a in enumerate(agents)}
    group, at = places[name]
    state = state_of(step, groups)[0] if team.spaces.critic_only else None
    return with_identity(observation_of(step, group, at)[0], 0, state)


def _observed_space(spec: Any) -> Space[Any]:
    """An unbounded spec keeps its digits, so that large numbers can be given an origin."""
    if isinstance(spec, data.Composite):
        return Dict({key: _observed_space(inner) for key, inner in spec.items()})
    if isinstance(spec, data.Unbounded) and spec.dtype in (torch.float64, torch.int64):
        return Box(-math.inf, math.inf, tuple(spec.shape), np.float64)
    return as_space(spec)


def _state_space(observed: Any, groups: dict[str, list[Any]]) -> Space[Any]:
    if "state" in observed.keys():
        return _observed_space(observed["state"])
    specs = [observed[group, "observation"] for group in groups]
    if any(isinstance(spec, data.Composite) or -1 in spec.shape for spec in specs):
        raise SettingError(
            "use_state needs a 'state' in the game's observation_spec, or observations that are "
            "arrays of one shape within each group; add a state, or leave out use_state"
        )
    return Box(-math.inf, math.inf, [sum(spec.shape.numel() for spec in specs)])
