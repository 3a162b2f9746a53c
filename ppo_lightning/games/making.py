"""Making a game from settings, and reading its agents' spaces."""

import importlib
import importlib.util
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from difflib import get_close_matches
from fnmatch import fnmatchcase
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym

from ppo_lightning.errors import SettingError, first_line, missing_extra
from ppo_lightning.rollouts.making import EnvMaker, naming_failures
from ppo_lightning.spaces import MASK, MaskSource, Spaces, Team
from ppo_lightning.spaces.reading import with_origin
from ppo_lightning.spaces.teams import TEAM, joined, team_spaces, with_identity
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
                factory = _found(factory)
            if not callable(factory) and hasattr(factory, "possible_agents"):
                raise SettingError("env_id is a game that is made already; give what makes it")
            if not callable(factory):  # a module
                factory = getattr(factory, "parallel_env", None) or factory.env
            return factory(**self.arguments(factory, row))


def _found(name: str) -> Any:
    """What a path names, or what makes the game that has this id in PettingZoo's registry."""
    if not all(part.isidentifier() for part in name.split(".")):
        return _registered(name)
    _require_installed(name.partition(".")[0], name)
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not name.startswith(error.name or ""):  # the module is there, and what it needs is not
            raise
    return import_object(name) if "." in name else _registered(name)


def _registered(name: str) -> Any:
    """As in Gymnasium, ``module:id`` first imports the module that registers the id."""
    module, _, game_id = name.rpartition(":")
    for package in ("pettingzoo", module or ("mpe2" if name.startswith("mpe/") else "pettingzoo")):
        _require_installed(package, name)
        importlib.import_module(package)
    import pettingzoo

    if not hasattr(pettingzoo, "make"):
        raise SettingError(
            f"'{name}' is no module, and PettingZoo {pettingzoo.__version__} has no registry of "
            "ids; upgrade it, or give a path such as pettingzoo.classic.tictactoe_v3"
        )
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    for kind in ("parallel", "aec"):
        with suppress(PettingZooRegistryError):
            return partial(pettingzoo.make, kind, pettingzoo.spec(kind, game_id))
    known = sorted({*pettingzoo.parallel_registry, *pettingzoo.aec_registry})
    nearest = get_close_matches(game_id, known, cutoff=0.3) or known[:3]
    raise SettingError(
        f"'{name}' is neither a module nor an id in PettingZoo's registry, whose nearest are "
        f"{nearest}. For an id that your own file registers, write my_file:ID"
    )


def _require_installed(package: str, name: str) -> None:
    if package in ("pettingzoo", "mpe2") and importlib.util.find_spec(package) is None:
        raise missing_extra("games", name)


def is_turn_based(game: Any, name: str) -> bool:
    import pettingzoo

    if isinstance(game, pettingzoo.AECEnv | pettingzoo.ParallelEnv):
        return isinstance(game, pettingzoo.AECEnv)
    remedy = "give what makes a ParallelEnv or an AECEnv"
    if isinstance(game, gym.Env):
        remedy = "one with a single agent needs GymRollouts"
    raise SettingError(f"'{name}' made a {type(game).__name__}, and no PettingZoo game; {remedy}")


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
            f"cannot read the spaces of '{name}' ({first_line(error)}); it needs "
            "possible_agents, each one's two spaces, and a reset that takes a seed"
        ) from error
    state = getattr(game, "state_space", None) if use_state else None
    if use_state and state is None:
        raise SettingError(
            f"use_state needs the game's state_space, and '{name}' has none; leave out use_state"
        )
    spaces = spaces_of(declared, teams, state)
    observe = game.observe if turn_based else lambda agent: started[0][agent]
    found = [_with_mask_axes(team, game, observe, infos) for team in spaces.teams]
    return joined([with_origins(t, partial(_first_seen, game, turn_based, t)) for t in found])


def _with_mask_axes(
    team: Team, game: Any, observe: Callable[[Any], Any], infos: Mapping[Any, Any]
) -> Team:
    """From the masks that its agents have at the start, if they have any by then."""
    spaces = team.spaces
    if spaces.mask_source and len(spaces.action) > 1:
        for agent in (agent for agent in game.agents if str(agent) in team.agents):
            with suppress(Exception):  # a game that is at fault is named when it is played
                spaces = spaces.with_mask_like(spaces.given_mask(observe(agent), infos[agent]))
    return team._replace(spaces=spaces)


def _first_seen(game: Any, turn_based: bool, team: Team, seed: int) -> Any:
    started, members = game.reset(seed=seed), set(team.agents)
    present = [agent for agent in game.agents if str(agent) in members]
    agent = present[seed % len(present)]
    seen = game.observe(agent) if turn_based else started[0][agent]
    return with_identity(seen, 0, game.state() if team.spaces.critic_only else None)


def with_origins(team: Team, first_observation: Callable[[int], Any]) -> Team:
    """Large numbers that change little are kept less their first value, as for a single agent."""
    entries = list(team.spaces.observation)
    for number, entry in enumerate(entries):
        # A team may join later, and a game that is at fault is named when it is played.
        with suppress(Exception):
            entries[number] = with_origin(entry, first_observation)
    return team._replace(spaces=replace(team.spaces, observation=tuple(entries)))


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
        raise SettingError("the game has no possible_agents; list there every agent that may play")
    members: dict[str, list[str]] = {}
    for name, wanted in (patterns or {"all": agents}).items():
        if not isinstance(name, str) or "/" in name or name in ("", TEAM):
            raise SettingError(f"a team cannot be named {name!r}; use other text, with no '/'")
        members[name] = []
        for pattern in map(str, [wanted] if isinstance(wanted, str) else wanted):
            found = (
                [pattern] if pattern in agents else [a for a in agents if fnmatchcase(a, pattern)]
            )
            if not found:
                raise SettingError(
                    f"teams names '{pattern}', and the agents are {agents}; name one of those"
                )
            members[name] += found
    placed = Counter(agent for team in members.values() for agent in team)
    for agent in agents:
        if placed[agent] != 1:
            raise SettingError(f"teams must name '{agent}' once, and does {placed[agent]} times")
    for name in (name for name, team in members.items() if not team):
        raise SettingError(f"the team '{name}' has no agent; name one, or leave the team out")
    return members
