"""Making a game from settings, and reading its agents' spaces."""

import importlib
import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import gymnasium as gym

from ppo_lightning.errors import SettingError, first_line, missing_extra
from ppo_lightning.rollouts.making import EnvMaker, naming_failures
from ppo_lightning.spaces import MASK, MaskSource, Spaces, Team
from ppo_lightning.spaces.teams import TEAM, joined, team_spaces
from ppo_lightning.storage.recipes import import_object

TeamPatterns = Mapping[str, Sequence[str] | str] | None


class Declared(NamedTuple):
    observation: gym.Space[Any]
    action: gym.Space[Any]
    mask_source: MaskSource | None


@dataclass(frozen=True)
class GameMaker(EnvMaker):
    def __call__(self, row: int = 0) -> Any:
        factory = self.env_id
        with naming_failures(self):
            if isinstance(factory, str):
                factory = _imported(factory)
            if not callable(factory) and hasattr(factory, "possible_agents"):
                raise SettingError("env_id is a game that is made already; give what makes it")
            if not callable(factory):  # a module
                factory = getattr(factory, "parallel_env", None) or factory.env
            return factory(**self.arguments(factory, row))


def _imported(path: str) -> Any:
    package = path.partition(".")[0]
    if package in ("pettingzoo", "mpe2") and importlib.util.find_spec(package) is None:
        raise missing_extra("games", path)
    try:
        return importlib.import_module(path)
    except ModuleNotFoundError as error:
        if not path.startswith(error.name or ""):  # the module is there, and what it needs is not
            raise
        return import_object(path)


def is_turn_based(game: Any, name: str) -> bool:
    import pettingzoo

    if isinstance(game, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        return isinstance(game, pettingzoo.AECEnv)
    remedy = "; one with a single agent needs GymRollouts" if isinstance(game, gym.Env) else ""
    raise SettingError(f"'{name}' made a {type(game).__name__}, and no PettingZoo game{remedy}")


def read_spaces(
    game: Any, name: str, teams: TeamPatterns, use_state: bool, use_masks: bool
) -> Spaces:
    turn_based = is_turn_based(game, name)
    try:
        agents, started = list(game.possible_agents), game.reset(seed=0)
        infos = game.infos if turn_based else first_turns(started)[1]
        in_info = any(MASK in info for info in infos.values())
        declared = {}
        for agent in agents:
            observation, action = game.observation_space(agent), game.action_space(agent)
            observed = isinstance(observation, gym.spaces.Dict) and MASK in observation.spaces
            source: Any = "observation" if observed else "info" if in_info else None
            declared[agent] = Declared(observation, action, source if use_masks else None)
    except Exception as error:
        raise SettingError(
            f"'{name}' breaks PettingZoo's contract ({first_line(error)}); it needs "
            "possible_agents, each one's two spaces, and a reset that takes a seed"
        ) from error
    state = getattr(game, "state_space", None) if use_state else None
    if use_state and state is None:
        raise SettingError(f"use_state needs the game's state_space, and '{name}' has none")
    return spaces_of(declared, teams, state)


def first_turns(started: Any) -> tuple[Mapping[Any, Any], Mapping[Any, Any]]:
    if not (isinstance(started, tuple) and len(started) == 2):
        raise ValueError(f"reset must return (observations, infos), and gave {started!r:.60}")
    return started


def spaces_of(declared: Mapping[Any, Declared], patterns: TeamPatterns, state: Any) -> Spaces:
    by_name, teams = {str(agent): own for agent, own in declared.items()}, []
    for name, agents in _members(list(by_name), patterns).items():
        first, *others = (
            team_spaces(own.observation, own.action, len(agents), state, own.mask_source)
            for own in map(by_name.__getitem__, agents)
        )
        for agent, other in zip(agents[1:], others, strict=True):
            if not first.matches(other):
                raise SettingError(
                    f"'{agents[0]}' and '{agent}' cannot share a policy.\n  {agents[0]} {first}\n"
                    f"  {agent} {other}\nPut them in teams of their own: "
                    "--data.teams='{NAME: [PATTERN], ...}'"
                )
        teams.append(Team(name, tuple(agents), first))
    return joined(teams)


def _members(agents: list[str], patterns: TeamPatterns) -> dict[str, list[str]]:
    if not agents:
        raise SettingError("the game has no possible_agents")
    members: dict[str, list[str]] = {}
    for name, wanted in (patterns or {"all": agents}).items():
        if not isinstance(name, str) or "/" in name or name in ("", TEAM):
            raise SettingError(f"a team cannot be named {name!r}")
        members[name] = []
        for pattern in map(str, [wanted] if isinstance(wanted, str) else wanted):
            found = (
                [pattern] if pattern in agents else [a for a in agents if fnmatchcase(a, pattern)]
            )
            if not found:
                raise SettingError(f"teams names '{pattern}', and the agents are {agents}")
            members[name] += found
    placed = [agent for team in members.values() for agent in team]
    for agent in agents:
        if placed.count(agent) != 1:
            raise SettingError(
                f"teams must name '{agent}' once, and does {placed.count(agent)} times"
            )
    if not all(members.values()):
        raise SettingError("a team has no agent")
    return members
