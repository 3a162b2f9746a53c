"""One agent for each team of a game, acting as one."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from ppo_lightning.acting import Decision
from ppo_lightning.agents.actor_critic import ActorCritic
from ppo_lightning.agents.base import Agent
from ppo_lightning.agents.passes import Passes
from ppo_lightning.batch import pack, unpack, valid_steps
from ppo_lightning.errors import SettingError
from ppo_lightning.spaces import MASK, Spaces, masks
from ppo_lightning.spaces.teams import TEAM, Place

KEY = "teams"
SCORED = ("log_prob", "entropy", "kl", "value", "value_error")
SHARED = ("reward", "done", "terminated", "is_init", "value_target", "old_log_prob")


class Teams(Agent):
    """Networks of its own for each team. A game with teams puts the algorithm's agent in one.

    Each team's networks run on every row, and a row takes its own team's results, so shapes stay
    fixed and the update compiles. A team's own keys are under ``batch["teams", NAME]``.

    Args:
        agent: Copied for each team.
        by_team: Other agents, for the teams that are named.
    """

    members: Any

    def __init__(
        self, agent: Agent = ActorCritic(), by_team: dict[str, Agent] | None = None
    ) -> None:
        super().__init__()
        self.templates: dict[Any, Agent] = {**(by_team or {})}
        self.templates[None] = agent

    def build(self, spaces: Spaces, *, critic: bool) -> None:
        names = [team.name for team in spaces.teams]
        if len(names) < 2 or not self.templates.keys() <= {None, *names}:
            named = [name for name in self.templates if name]
            raise SettingError(
                f"Teams needs a game with teams {named}, and the teams are {names}; name them "
                "in --data.teams"
            )
        self.places = [Place(spaces, number) for number in range(len(names))]
        made = (copy.deepcopy(self.templates.get(name, self.templates[None])) for name in names)
        self.members = nn.ModuleList(made)
        for place, member in self._each():
            member.build_for(place.spaces, critic=critic)
        members = [member for _, member in self._each()]
        lengths = {member.sequence_length for member in members} - {1}
        if len(lengths) > 1:
            raise SettingError(
                f"the teams' agents differ in sequence_length: {lengths}; give them one"
            )
        self.sequence_length = lengths.pop() if lengths else 1
        self.state_sizes = [member.initial_state(1).shape[1] for member in members]
        counts = [member.critic_feature_count or 0 for member in members]
        self.critic_feature_count = sum(counts) if all(counts) else None
        self._note_built(spaces, critic)

    def act(
        self,
        observation: dict[str, Tensor],
        mask: Tensor | None,
        state: Tensor,
        generator: torch.Generator | None,
    ) -> Decision:
        sent: dict[str, Tensor] = {}
        kept: dict[str, Tensor] = {}
        records, states = {}, []
        for (place, member), own in zip(
            self._each(), state.split(self.state_sizes, 1), strict=True
        ):
            action, record, after = member.act(
                place.own(observation), _mask(place, mask), own, generator
            )
            sent |= place.named(action)
            kept |= place.named(unpack(record["action"], "action"))
            records[place.team.name] = {key: v for key, v in record.items() if key != "action"}
            states.append(after)
        rows = state.shape[:1]
        record = {"action": pack(kept, "action", rows), KEY: TensorDict(records, rows)}
        return Decision(sent, record, torch.cat(states, 1))

    def annotate(self, batch: TensorDict) -> TensorDict:
        views = []
        for place, member in self._each():
            member.local_state = place.own(self.local_state)
            given = self._view(place, batch)
            passed_in = set(given.keys()) - set(batch[KEY, place.team.name].keys())
            views.append(member.annotate(given))
            self.local_state |= place.named(member.local_state)
            batch[KEY, place.team.name] = views[-1].exclude(*passed_in)
        return self._gathered(batch, views, ("old_log_prob", "old_value", "next_value"))

    def score(self, batch: TensorDict) -> TensorDict:
        views = [member.score(self._view(place, batch)) for place, member in self._each()]
        has_head = any("value_error" in view.keys() for view in views)
        for place, view in zip(self.places, views, strict=True):
            if has_head and "value_error" not in view.keys():
                view["value_error"] = (view["value"] - view["value_target"]).square()
            batch[KEY, place.team.name] = view
        if self.critic_feature_count and "critic_features" in views[0].keys():
            batch["critic_features"] = self._side_by_side(
                batch, [v["critic_features"] for v in views]
            )
        return self._gathered(batch, views, SCORED)

    def values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        now, following = zip(
            *(m.values(self._view(p, batch)) for p, m in self._each()), strict=True
        )
        return self._chosen(batch, now), self._chosen(batch, following)

    def features_for_values(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        both = (member.features_for_values(self._view(p, batch)) for p, member in self._each())
        now, following = zip(*both, strict=True)
        return self._side_by_side(batch, now), self._side_by_side(batch, following)

    def serve(self, readers: Sequence[object]) -> None:
        if self.built_for is not None:
            for member in self.members:
                member.serve(readers)

    def before_update(self, batch: TensorDict) -> None:
        for place, member in self._each():
            member.before_update(self._view(place, batch))

    def after_update(self, batch: TensorDict) -> None:
        for place, member in self._each():
            member.after_update(self._view(place, batch))

    @contextmanager
    def in_rollout(
        self, num_envs: int, steps: int, generator: torch.Generator | None
    ) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.in_rollout(num_envs, steps, generator))
            yield

    @contextmanager
    def using_passes(self, passes: Passes) -> Iterator[None]:
        with ExitStack() as stack:
            for member in self.members:
                stack.enter_context(member.using_passes(passes))
            yield

    def initial_state(self, num_envs: int) -> Tensor:
        return torch.cat([member.initial_state(num_envs) for member in self.members], 1)

    def critic_parameters(self) -> Iterator[nn.Parameter]:
        for member in self.members:
            yield from member.critic_parameters()

    def mask_axes(self) -> dict[str, list[str]]:
        return {
            place.prefix + name: [place.prefix + each for each in earlier]
            for place, member in self._each()
            for name, earlier in member.mask_axes().items()
        }

    def source_digests(self) -> dict[str, str]:
        return {
            f"{name} of the team '{place.team.name}'": digest
            for place, member in self._each()
            for name, digest in member.source_digests().items()
        }

    def reset_exploration(self) -> None:
        for member in self.members:
            member.reset_exploration()

    def _each(self) -> Iterator[tuple[Place, Agent]]:
        return zip(self.places, self.members, strict=True)

    def _view(self, place: Place, batch: TensorDict) -> TensorDict:
        """The batch as this team's agent would have it alone. Other teams' rows are not valid."""
        view = batch.select(*SHARED, strict=False).update(batch[KEY, place.team.name])
        for key in ("observation", "next_observation", "action"):
            if key in batch.keys():
                bare = key.removeprefix("next_")
                view[key] = pack(place.own(unpack(batch[key], bare)), bare, batch.batch_size)
        if place.spaces.mask_source:
            view[MASK] = _mask(place, batch[MASK])
        view["valid"] = valid_steps(batch) & (batch["observation", TEAM] == place.number)
        return view

    def _chosen(self, batch: TensorDict, each: Sequence[Tensor]) -> Tensor:
        chosen = each[0]
        for number, values in enumerate(each[1:], 1):
            chosen = torch.where(batch["observation", TEAM] == number, values, chosen)
        return chosen

    def _gathered(
        self, batch: TensorDict, views: Sequence[TensorDict], keys: Sequence[str]
    ) -> TensorDict:
        for key in keys:
            if key in views[0].keys():
                batch[key] = self._chosen(batch, [view[key] for view in views])
        return batch

    def _side_by_side(self, batch: TensorDict, each: Sequence[Tensor]) -> Tensor:
        """Zero but for the row's own team, so that one linear head is a head for each."""
        team = batch["observation", TEAM][..., None]
        return torch.cat([torch.where(team == n, values, 0) for n, values in enumerate(each)], -1)


def _mask(place: Place, mask: Tensor | None) -> Tensor | None:
    if mask is None or not place.spaces.mask_source:
        return None
    return masks.columns(mask, place.flags)
