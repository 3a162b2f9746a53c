"""A saved policy, asked about the steps that a student has taken."""

from typing import Any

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


class Teacher:
    """In a game it teaches each agent as the agent of that name, whatever team that is in."""

    def __init__(self, source: str, student: Agent, spaces: Spaces) -> None:
        self.source = source
        self.agent, taught = load_agent(source)
        self.agent.requires_grad_(False).to(student.initial_state(1).device)
        if taught.teams and spaces.teams and (lacking := seats(spaces).keys() - seats(taught)):
            raise SettingError(
                f"the teacher {source} has played {list(seats(taught))}, and not "
                f"{sorted(lacking)}; name a run of this game"
            )
        self.agents = list(seats(spaces))
        self.places = [place for place, _ in members(student, spaces)]
        #: Each team of the student's with each of the teacher's that has some of its agents.
        self.pairs: list[tuple[Place, Place, Any]] = []
        for ours, learner in members(student, spaces):
            for theirs, member in members(self.agent, taught):
                if not (spaces.teams and taught.teams) or self._shared(ours, theirs):
                    self._require_inputs(ours, theirs, member)
                    _require_like_heads(member, learner)
                    self.pairs.append((ours, theirs, member))

    def distributions(self, batch: TensorDict, local_state: dict[str, Tensor]) -> dict[str, Tensor]:
        """For each of the student's teams. In other teams' rows it has the student's own."""
        found: dict[str, Tensor] = {}
        for ours, theirs, member in self.pairs:
            rows = self._rows(ours, theirs, len(batch))
            steps = self._as_seen(batch, rows, ours, theirs, member)
            taught = replay(member, steps, local_state, f"{ours.prefix}{theirs.prefix}memory")
            key = f"{ours.prefix}distribution"
            if key not in found:
                found[key] = of_team(batch, ours)["old_distribution"].float().clone()
            found[key][rows] = taught["old_distribution"].float()
        return found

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


def of_team(batch: TensorDict, place: Place) -> TensorDict:
    """Where the batch has what this team's networks gave."""
    return batch["teams", place.team.name] if place.prefix else batch


def _inputs(place: Place, member: Agent) -> list[Entry]:
    names = member.policy_inputs(place.spaces)
    return [entry for entry in place.spaces.observation if entry.name in names]


def _with_origin(values: Tensor, ours: Entry, theirs: Entry) -> Tensor:
    """Each run has taken an origin of its own from large numbers."""
    if ours.origin is None and theirs.origin is None:
        return values
    before, after = (0 if entry.origin is None else entry.origin for entry in (ours, theirs))
    return values + values.new_tensor(before - after)


def _require_like_heads(teacher: Agent, student: Agent) -> None:
    theirs, own = _heads(teacher), _heads(student)
    if not own or theirs != own:
        raise SettingError(
            f"distilling needs two ActorCritic agents that act alike.\n  the teacher: {theirs}"
            f"\n  the student: {own}\nGive the student the teacher's continuous_head, or clone"
            " its episodes with Cloning"
        )


def _heads(agent: Any) -> list[str]:
    described = []
    for head in getattr(getattr(agent, "heads", None), "heads", []):
        span = [getattr(head, name, torch.zeros(0)).tolist() for name in ("center", "scale")]
        scaling = f" around {span[0]} by {span[1]}" if span[0] else ""
        described.append(f"{type(head).__name__} for ({head.entry}){scaling}")
    return described
