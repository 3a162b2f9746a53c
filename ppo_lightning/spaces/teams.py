"""A game's agents, in teams that each share one policy, as the spaces of one row."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces as gym

from ppo_lightning.errors import SettingError
from ppo_lightning.spaces.entry import Entry
from ppo_lightning.spaces.nested import MaskSource, Spaces, Team
from ppo_lightning.spaces.pick import PickEntry
from ppo_lightning.spaces.sets import SetEntry

#: The entries that are added to what an agent observes.
INDEX, STATE, TEAM = "agent_index", "game_state", "team"


def team_spaces(
    observation: gym.Space[Any],
    action: gym.Space[Any],
    size: int,
    state: gym.Space[Any] | None,
    mask_source: MaskSource | None,
) -> Spaces:
    own = (
        dict(observation.spaces)
        if isinstance(observation, gym.Dict)
        else {"observation": observation}
    )
    for name in own.keys() & {INDEX, STATE}:
        raise SettingError(
            f"the game's observations have a key '{name}', which is reserved; rename it"
        )
    added = {INDEX: gym.Discrete(size)} | ({} if state is None else {STATE: state})
    spaces = Spaces.from_gymnasium(
        gym.Dict([*own.items(), *added.items()]), action, mask_source=mask_source
    )
    spaces = spaces if spaces.mask_size else replace(spaces, mask_source=None)
    return replace(spaces, critic_only=() if state is None else (STATE,))


def with_identity(observation: Any, index: Any, state: Any = None) -> dict[Any, Any]:
    """What an agent observes, as ``team_spaces`` lays it out."""
    own = observation if isinstance(observation, Mapping) else {"observation": observation}
    return {**own, INDEX: index} if state is None else {**own, INDEX: index, STATE: state}


def blank(entry: Entry) -> np.ndarray:
    """What a row holds in an entry that its agent does not observe. A choice stays in its space."""
    if isinstance(entry, SetEntry):
        return np.array(entry.empty)
    zeros = np.zeros(entry.shape, entry.stored_dtype)
    return zeros.clip(entry.low, entry.high).astype(zeros.dtype) if entry.categorical else zeros


def joined(teams: Sequence[Team]) -> Spaces:
    """With several teams a row has the entries of all, under their names, and uses its own."""
    if len(teams) == 1:
        return replace(teams[0].spaces, teams=tuple(teams))

    def named(team: Team, entry: Entry) -> Entry:
        if isinstance(entry, PickEntry):
            entry = replace(entry, of=f"{team.name}/{entry.of}")
        if isinstance(entry, SetEntry):
            own, edges = (
                fields and tuple(replace(e, name=f"{team.name}/{e.name}") for e in fields)
                for fields in (entry.fields, entry.edge_fields)
            )
            entry = replace(entry, fields=own or (), edge_fields=edges)
        return replace(entry, name=f"{team.name}/{entry.name}", path=(team.name, *entry.path))

    is_ragged = any(team.spaces.ragged_masks for team in teams)
    if is_ragged:  # their masks share a row, so all take that form
        teams = [team._replace(spaces=replace(team.spaces, mask_axes=True)) for team in teams]

    which = Entry(TEAM, (TEAM,), True, np.array(0), np.array(len(teams) - 1))
    observation = [named(team, entry) for team in teams for entry in team.spaces.observation]
    action = [named(team, entry) for team in teams for entry in team.spaces.action]
    return Spaces(
        (which, *observation),
        tuple(action),
        {entry.name: entry.name for entry in action},
        next(filter(None, (team.spaces.mask_source for team in teams)), None),
        teams=tuple(teams),
        mask_axes=is_ragged,
    )


class Place:
    """Where one team's entries and mask lie among a row's."""

    def __init__(self, spaces: Spaces, number: int) -> None:
        self.number, self.team = number, spaces.teams[number]
        self.spaces = replace(self.team.spaces, observation=_as_read(spaces, number))
        self.prefix = f"{self.team.name}/" if len(spaces.teams) > 1 else ""
        start = sum(team.spaces.mask_size for team in spaces.teams[:number])
        self.flags = slice(start, start + self.spaces.mask_size)

    def own(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {
            k.removeprefix(self.prefix): v for k, v in entries.items() if k.startswith(self.prefix)
        }

    def named(self, entries: Mapping[str, Any]) -> dict[str, Any]:
        return {self.prefix + name: value for name, value in entries.items()}


def _as_read(spaces: Spaces, number: int) -> tuple[Entry, ...]:
    """A team's entries, with the row's origins, which ``read_as`` may have changed."""
    start = sum(len(team.spaces.observation) for team in spaces.teams[:number])
    start += len(spaces.teams) > 1  # the entry that names the team
    pairs = zip(spaces.teams[number].spaces.observation, spaces.observation[start:], strict=False)
    return tuple(replace(read, name=own.name, path=own.path) for own, read in pairs)


def seats(spaces: Spaces) -> dict[str, tuple[Place, int]]:
    """Each agent's team and index in it, in the order of a game's rows."""
    places = [Place(spaces, number) for number in range(len(spaces.teams))]
    return {name: (p, index) for p in places for index, name in enumerate(p.team.agents)}
