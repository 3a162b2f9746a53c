"""A saved policy plays each agent as the agent of that name, whatever its teams were."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ppo_lightning.acting import Acting, Decision
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import Entry, SetEntry, Spaces
from ppo_lightning.spaces.ragged import from_numpy
from ppo_lightning.spaces.teams import INDEX, TEAM, Place, blank, seats
from ppo_lightning.spaces.tensors import Tensors, choose


class Overlap(NamedTuple):
    """The agents that a team of this run's shares with one of the saved run's."""

    ours: Place
    theirs: Place
    #: For each agent of our team, its index in theirs, or -1.
    indices: Tensor
    #: From our origin to theirs, for each entry that an actor reads.
    shifts: Tensors


class Lineup:
    """Turns this run's rows into those of the saved run, and its actions back."""

    def __init__(self, source: str, ours: Spaces, theirs: Spaces, device: torch.device) -> None:
        _require_same_game(source, ours, theirs)
        self.spaces = theirs
        self.blanks = {
            e.name: from_numpy(np.asarray(blank(e))).to(device) for e in theirs.observation
        }
        self.overlaps = [
            _overlap(own, other, device)
            for own in _places(ours)
            for other in _places(theirs)
            if set(own.team.agents) & set(other.team.agents)
        ]

    def act(
        self,
        agent: Acting,
        observation: Tensors,
        mask: Tensor | None,
        state: Tensor,
        generator: Any,
    ) -> Decision:
        count = len(state)
        seen = {name: each.expand(count, *each.shape) for name, each in self.blanks.items()}
        allowed = None if mask is None else self._all_allowed(mask)
        chosen = []
        for ours, theirs, indices, shifts in self.overlaps:
            own = ours.own(observation)
            index = indices[own[INDEX].long()]
            rows = index >= 0
            if ours.prefix:
                rows &= observation[TEAM] == ours.number
            given = {name: own[name] + shift for name, shift in shifts.items()} | {INDEX: index}
            given |= {
                entry.name: own[entry.name]
                for entry in _for_acting(ours)
                if entry in ours.spaces.sets
            }
            given = theirs.named(given)
            if theirs.prefix:
                given[TEAM] = torch.full_like(index, theirs.number)
            for name, values in given.items():
                seen[name] = choose(rows, values.to(seen[name].dtype), seen[name])
            if mask is not None and allowed is not None:
                flags = choose(rows, mask[:, ours.flags], allowed[:, theirs.flags])
                allowed[:, theirs.flags] = flags
            chosen.append(rows)
        taken, record, after = agent.act(seen, allowed, state, generator)
        action: Tensors = {}
        for (ours, theirs, _, _), rows in zip(self.overlaps, chosen, strict=True):
            for name, values in ours.named(theirs.own(taken)).items():
                action[name] = choose(rows, values, action[name]) if name in action else values
        return Decision(action, record, after)

    def _all_allowed(self, mask: Tensor) -> Tensor:
        if self.spaces.ragged_masks:
            return from_numpy(self.spaces.all_allowed(len(mask))).to(mask.device)
        return mask.new_ones(len(mask), self.spaces.mask_size)


def _places(spaces: Spaces) -> list[Place]:
    return [Place(spaces, number) for number in range(len(spaces.teams))]


def _overlap(ours: Place, theirs: Place, device: torch.device) -> Overlap:
    known = {name: index for index, name in enumerate(theirs.team.agents)}
    indices = torch.tensor([known.get(name, -1) for name in ours.team.agents], device=device)
    shifts = {}
    for own, other in zip(_for_acting(ours), _for_acting(theirs), strict=True):
        if isinstance(own, SetEntry):
            continue
        gap = np.asarray(_origin(own) - _origin(other), own.stored_dtype)
        shifts[own.name] = torch.as_tensor(gap, device=device)
    return Overlap(ours, theirs, indices, shifts)


def _require_same_game(source: str, ours: Spaces, theirs: Spaces) -> None:
    own, saved = (
        {
            name: [str(entry) for entry in (*_for_acting(place), *place.spaces.action)]
            for name, (place, _) in seats(spaces).items()
        }
        for spaces in (ours, theirs)
    )
    if own != saved:
        raise SettingError(
            f"'{source}' was trained on another game.\n  it: {saved}\n  this: {own}\n"
            "Name a run of this game, or random"
        )


def _for_acting(place: Place) -> list[Entry]:
    """An actor does without what only a critic reads, so that may differ."""
    spaces = place.spaces
    return [e for e in spaces.observation if e.name != INDEX and not e.within(spaces.critic_only)]


def _origin(entry: Entry) -> Any:
    return 0 if entry.origin is None else entry.origin
