"""A saved policy, asked about the steps that a student has taken."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from ppo_lightning.agents import Agent
from ppo_lightning.agents.loading import load_agent
from ppo_lightning.batch import pack, unpack
from ppo_lightning.errors import SettingError
from ppo_lightning.imitation.replaying import replay
from ppo_lightning.imitation.teams import members
from ppo_lightning.spaces import MASK, Entry, Spaces
from ppo_lightning.spaces.teams import INDEX, Place, seats


class Pair(NamedTuple):
    """A team of the student's, and one of the teacher's that has some of its agents."""

    ours: Place
    student: Any
    theirs: Place
    teacher: Any


class SavedPolicy:
    """In a game it teaches each agent as the agent of that name, whatever team that is in."""

    def __init__(self, source: str, student: Agent, spaces: Spaces) -> None:
        self.source, self.student = source, student
        self.agent, taught = load_agent(source)
        self.agent.requires_grad_(False).to(student.initial_state(1).device)
        if taught.teams and spaces.teams and (lacking := seats(spaces).keys() - seats(taught)):
            raise SettingError(
                f"the teacher {source} has played {list(seats(taught))}, and not "
                f"{sorted(lacking)}; name a run of this game"
            )
        self.agents = list(seats(spaces))
        self.students = members(student, spaces)
        self.pairs: list[Pair] = []
        for ours, learner in self.students:
            for theirs, member in members(self.agent, taught):
                if not (spaces.teams and taught.teams) or self._shared(ours, theirs):
                    self._require_inputs(ours, theirs, member)
                    self._require_actions(ours, theirs)
                    self.pairs.append(Pair(ours, learner, theirs, member))

    def ask(
        self,
        batch: TensorDict,
        local_state: dict[str, Tensor],
        generator: torch.Generator | None = None,
    ) -> Iterator[tuple[Pair, Any, TensorDict]]:
        """Each pair with its rows of the batch, and what ``replay`` gives on those."""
        for pair in self.pairs:
            ours, _, theirs, member = pair
            rows, key = self._rows(ours, theirs, len(batch)), f"{ours.prefix}{theirs.prefix}memory"
            steps = self._as_seen(batch, rows, ours, theirs, member)
            yield pair, rows, replay(member, steps, local_state, key, generator)

    def _shared(self, ours: Place, theirs: Place) -> list[str]:
        """A teacher that was trained alone, outside any game, teaches every agent."""
        known = set(theirs.team.agents or ours.team.agents)
        return [name for name in ours.team.agents if name in known]

    def _rows(self, ours: Place, theirs: Place, count: int) -> Any:
        if not self.agents:
            return slice(None)
        shared = set(self._shared(ours, theirs))
        is_shared = torch.tensor([name in shared for name in self.agents])
        return is_shared.repeat(count // len(self.agents)).nonzero()[:, 0]

    def _as_seen(
        self, batch: TensorDict, rows: Any, ours: Place, theirs: Place, member: Agent
    ) -> TensorDict:
        """Those rows, as the teacher's own run would have held them."""
        steps = batch.select("observation", "is_init", "valid", MASK, strict=False)[rows]
        observed = ours.own(unpack(steps.pop("observation"), "observation"))
        own = {entry.name: entry for entry in ours.spaces.observation}
        entries = {
            entry.name: _with_origin(observed[entry.name], own[entry.name], entry)
            for entry in _inputs(theirs, member)
        }
        if theirs.team.agents and INDEX in entries:
            places = {name: index for index, name in enumerate(theirs.team.agents)}
            index = entries[INDEX].new_tensor([places[a] for a in self._shared(ours, theirs)])
            entries[INDEX] = index.repeat(len(steps) // len(index))[:, None].expand(steps.shape)
        steps["observation"] = pack(entries, "observation", steps.shape)
        mask = steps.pop(MASK, None)
        return steps.set(MASK, mask[..., ours.flags]) if ours.spaces.mask_source else steps

    def _require_inputs(self, ours: Place, theirs: Place, member: Agent) -> None:
        given = [str(entry) for entry in ours.spaces.observation]
        for entry in _inputs(theirs, member):
            is_renumbered = entry.name == INDEX and ours.team.agents and theirs.team.agents
            if str(entry) not in given and not is_renumbered:
                raise SettingError(
                    f"the teacher {self.source} reads ({entry}), and this environment gives "
                    f"({'; '.join(given)}); to keep an entry from the student, use critic_only"
                )
        if theirs.spaces.mask_source and not ours.spaces.mask_source:
            raise SettingError(
                f"the teacher {self.source} needs action masks, and gets none here; "
                "use an environment that gives them"
            )

    def _require_actions(self, ours: Place, theirs: Place) -> None:
        own, taught = ("; ".join(map(str, place.spaces.action)) for place in (ours, theirs))
        if own != taught:
            raise SettingError(
                f"the teacher {self.source} acts by ({taught}), and this environment takes "
                f"({own}); name a run with the same actions"
            )


def _inputs(place: Place, member: Agent) -> list[Entry]:
    names = member.policy_inputs(place.spaces)
    return [entry for entry in place.spaces.observation if entry.name in names]


def _with_origin(values: Tensor, ours: Entry, theirs: Entry) -> Tensor:
    """Each run has taken an origin of its own from large numbers."""
    if ours.origin is None and theirs.origin is None:
        return values
    before, after = (0 if entry.origin is None else entry.origin for entry in (ours, theirs))
    return values + values.new_tensor(before - after)
