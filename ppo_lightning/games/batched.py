"""TorchRL's multi-agent environments, VMAS among them, whose tensors stay on their device."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from gymnasium.spaces import Box, Space
from tensordict import TensorDict
from torch import Tensor
from torchrl import data

from ppo_lightning.errors import SettingError, SimulatorError
from ppo_lightning.games.making import Declared, TeamPatterns, spaces_of
from ppo_lightning.games.scores import Episode, Outcome
from ppo_lightning.games.vmas import OwnRandomness
from ppo_lightning.rollouts.backends import attributes
from ppo_lightning.rollouts.backends.torchrl_specs import as_space
from ppo_lightning.rollouts.environments import BatchedEnvironments
from ppo_lightning.rollouts.snapshots.in_place import InPlace
from ppo_lightning.spaces import MASK, Spaces
from ppo_lightning.spaces.teams import TEAM, seats, with_identity
from ppo_lightning.spaces.tensors import Tensors, read_observation


def read_spaces(env: Any, teams: TeamPatterns, use_state: bool, use_masks: bool) -> Spaces:
    if len(env.batch_size) != 1 or not getattr(env, "group_map", None):
        raise SettingError(
            "a TorchRL game needs one batch dimension, and a group_map of its agents; one with a "
            "single agent needs GymRollouts with backend=torchrl"
        )
    observed, acted, declared = (
        env.full_observation_spec_unbatched,
        env.full_action_spec_unbatched,
        {},
    )
    for group, agents in env.group_map.items():
        if "mask" in observed[group].keys():
            raise SettingError("this game's agents come and go; give the PettingZoo game itself")
        for index, agent in enumerate(agents):
            masked = use_masks and MASK in observed[group].keys()
            own = (
                as_space(spec[index])
                for spec in (observed[group, "observation"], acted[group, "action"])
            )
            declared[agent] = Declared(next(own), next(own), "info" if masked else None)
    return spaces_of(declared, teams, _state_space(env) if use_state else None)


def _state_space(env: Any) -> Space[Any]:
    observed = env.full_observation_spec_unbatched
    if "state" in observed.keys():
        return as_space(observed["state"])
    specs = [observed[group, "observation"] for group in env.group_map]
    if any(isinstance(spec, data.Composite) or -1 in spec.shape for spec in specs):
        raise SettingError(
            "use_state needs a 'state' in the game's observation_spec, or observations that are "
            "arrays of one shape within each group; add a state, or leave out use_state"
        )
    return Box(-math.inf, math.inf, [sum(spec.shape.numel() for spec in specs)])


def _state(env: Any, step: Any) -> Any:
    """The game's own, or else all that its agents observe, side by side."""
    if "state" in step.keys():
        return step["state"]
    return torch.cat([step[group, "observation"].flatten(1).float() for group in env.group_map], 1)


def finished(rollout: TensorDict, games: int) -> tuple[list[Episode], list[Outcome]]:
    """The episodes and the games that ended in a rollout, in order."""
    returns, ended = rollout["episode_return"].T, rollout["episode_length"].T > 0
    places, totals = ended.nonzero().tolist(), returns[ended].tolist()
    episodes = [
        Episode(move, row, total) for (move, row), total in zip(places, totals, strict=True)
    ]
    size = len(rollout) // games
    starts = range(0, len(episodes), size)
    return episodes, [Outcome(episodes[at].move, totals[at : at + size]) for at in starts]


class BatchedGames(BatchedEnvironments):
    """Every agent of every game acts on each step, and a game's agents end together."""

    def __init__(self, env: Any, spaces: Spaces, info_keys: Sequence[str] = ()) -> None:
        self.games, self.seats = env.batch_size[0], seats(spaces)
        super().__init__(spaces, self.games * len(self.seats), info_keys)
        self.env, self.randomness, self.saver = env, OwnRandomness(), InPlace(env)
        #: Each agent's group, and its place in it.
        self.found = {
            str(a): (g, at) for g, agents in env.group_map.items() for at, a in enumerate(agents)
        }

    def reset(self, seed: int) -> None:
        with self.randomness.in_place():
            self.env.set_seed(seed)
            self.current = self.env.reset()
        self.ended_alone = torch.zeros_like(self._for_all(self.current["done"]))
        self.observation, self.mask = self._observe(self.current), self._mask(self.current)

    def step(self, actions: Tensors) -> dict[str, Any]:
        by_seat = {name: value.unflatten(0, (self.games, -1)) for name, value in actions.items()}
        chosen = {}
        for seat, (agent, (place, _)) in enumerate(self.seats.items()):
            (chosen[agent],) = (value[:, seat] for value in place.own(by_seat).values())
        for group, agents in self.env.group_map.items():
            spec, action = (
                self.env.full_action_spec[group, "action"],
                torch.stack([chosen[str(a)] for a in agents], 1),
            )
            if isinstance(spec, data.OneHot):
                action = torch.nn.functional.one_hot(action, spec.n)
            self.current[group, "action"] = action.reshape(spec.shape).to(spec.dtype)
        with self.randomness.in_place():
            stepped, self.current = self.env.step_and_maybe_reset(self.current)
        after = stepped["next"]
        done = self._for_all(after["done"])
        if (own := self._rows(after, "done")) is not None:
            self.ended_alone = self.ended_alone | (own.flatten() & ~done)
        self.observation, self.mask = self._observe(self.current), self._mask(self.current)
        reward = self._rows(after, "reward")
        info = {key: self._rows(after, "info", key) for key in self.info_keys}
        return {
            "reward": (
                self._for_all(after["reward"]) if reward is None else reward.flatten()
            ).float(),
            "terminated": self._for_all(after["terminated"]),
            "done": done,
            "next_observation": self._observe(after),
            "info": {key: found for key, found in info.items() if found is not None},
        }

    def check(self, steps: dict[str, Any]) -> None:
        if self.ended_alone.any():
            raise SimulatorError(
                "an agent was done before its game, and a batched game's agents must end "
                "together; give it as a PettingZoo game, whose agents may leave"
            )

    def _for_all(self, value: Tensor) -> Tensor:
        return value.reshape(self.games).repeat_interleave(len(self.seats))

    def _rows(self, step: Any, *key: str) -> Tensor | None:
        found = [(step.get((self.found[a][0], *key), None), self.found[a][1]) for a in self.seats]
        if any(group is None for group, _ in found):
            return None
        return torch.stack([group[:, at] for group, at in found], 1).flatten(0, 1)

    def _observe(self, step: Any) -> Tensors:
        zero, each = torch.zeros_like(step["done"].reshape(self.games), dtype=torch.long), []
        state = _state(self.env, step) if self.spaces.teams[0].spaces.critic_only else None
        for agent, (place, index) in self.seats.items():
            group, at = self.found[agent]
            seen = with_identity(step[group, "observation"][:, at], zero + index, state)
            own = place.named(read_observation(place.spaces, seen, self.games))
            each.append({TEAM: zero + place.number} | own if place.prefix else own)
        rows = {}
        for entry in self.spaces.observation:
            blank = next(own[entry.name] for own in each if entry.name in own)
            rows[entry.name] = torch.stack([own.get(entry.name, blank) for own in each], 1).flatten(
                0, 1
            )
        return rows

    def _mask(self, step: Any) -> Tensor | None:
        if not self.spaces.mask_source:
            return None
        mask = step["done"].new_ones(self.games, len(self.seats), self.spaces.mask_size)
        for seat, (agent, (place, _)) in enumerate(self.seats.items()):
            if place.spaces.mask_source:
                group, at = self.found[agent]
                mask[:, seat, place.flags] = step[group, MASK][:, at].flatten(1)
        return mask.flatten(0, 1)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        with self.randomness.in_place():
            return attributes.call(self.env, self.games, name, args, kwargs)

    def snapshot(self) -> dict[str, Any]:
        own = self.current, self.observation, self.mask, self.randomness.state
        return self.saver.snapshot(own, self.current["done"].device)

    def restore(self, snapshot: Any) -> None:
        own = self.saver.restore(snapshot, self.current["done"].device)
        self.current, self.observation, self.mask, self.randomness.state = own

    def close(self) -> None:
        self.env.close(raise_if_closed=False)
