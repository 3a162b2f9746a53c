"""TorchRL's multi-agent environments, VMAS among them, whose tensors stay on their device."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torchrl import data

from ppo_lightning.errors import SimulatorError
from ppo_lightning.games.batched_specs import decoded, groups_of, observation_of, spec_of, state_of
from ppo_lightning.games.vmas import OwnRandomness
from ppo_lightning.rollouts import infos
from ppo_lightning.rollouts.backends import attributes
from ppo_lightning.rollouts.environments import BatchedEnvironments
from ppo_lightning.rollouts.snapshots.in_place import InPlace
from ppo_lightning.runtime.capacity import same_threads
from ppo_lightning.spaces import Spaces
from ppo_lightning.spaces.teams import INDEX, TEAM, blank, seats, with_identity
from ppo_lightning.spaces.tensors import Tensors, choose, read_observation

#: Among a step's outcomes: an agent is out of play in a way that only turns would explain.
WAITS = "waits"


class BatchedGames(BatchedEnvironments):
    """Every agent that is in play acts on each step. The others' rows are padding.

    An agent leaves when it is done, or when its group's ``mask`` drops it, and joins when that mask
    takes it in. A step also gives ``seats``, from which each seat's result in its game is summed.
    """

    def __init__(self, env: Any, spaces: Spaces, info_keys: Sequence[str] = ()) -> None:
        self.games, self.seats = env.batch_size[0], seats(spaces)
        super().__init__(spaces, self.games * len(self.seats), info_keys)
        self.groups = groups_of(env)
        self.env, self.randomness, self.saver = env, OwnRandomness(), InPlace(env)
        #: Each agent's group, and its place in it.
        self.found = {
            str(a): (g, at) for g, agents in self.groups.items() for at, a in enumerate(agents)
        }
        specs = env.full_observation_spec
        self.specs = {a: spec_of(specs[g, "observation"], at) for a, (g, at) in self.found.items()}

    def reset(self, seed: int) -> None:
        with self.randomness.in_place():
            self.env.set_seed(seed)
            self.current = self.env.reset()
        #: The rows whose agent has left the game that is going on.
        self.left = torch.zeros_like(self._for_all(self.current["done"]))
        #: What stands in for another team's entries, and for those of an agent that is out of play.
        self.blanks = {
            entry.name: torch.as_tensor(blank(entry), device=self.left.device)
            for entry in self.spaces.observation
        }
        self.can_leave = self._has(self.current, "mask")
        self._show()

    def step(self, actions: Tensors) -> dict[str, Any]:
        self._put(actions)
        with self.randomness.in_place():
            stepped, self.current = self.env.step_and_maybe_reset(self.current)
        after = stepped["next"]
        own = self._rows(after, "reward")
        reward = (self._for_all(after["reward"]) if own is None else own.flatten()).float()
        info = {key: self._rows(after, "info", key) for key in self.info_keys}
        done = self._for_all(after["done"])
        step = {
            "reward": reward,
            "terminated": self._for_all(after["terminated"]),
            "done": done,
            "info": {
                key: infos.as_column(found) for key, found in info.items() if found is not None
            },
            "seats": {"reward": reward, "done": done, "valid": self.playing},
        }
        self.can_leave = self._has(after, "mask") or self._has(after, "done")
        if self.can_leave:
            step = self._come_and_go(step, after)
        next_observation = self._observe(after, self.playing)
        self._show()
        return step | {"next_observation": next_observation}

    def _come_and_go(self, step: dict[str, Any], after: Any) -> dict[str, Any]:
        """The step, with each agent's own ending, and nothing for those that were out of play."""
        valid, game_done = self.playing, step["done"]
        own_done, present = self._flags(after, "done", False), self._flags(after, "mask", True)
        done = valid & (game_done | own_done | ~present)
        terminated = torch.where(
            own_done, self._flags(after, "terminated", True), step["terminated"] | ~game_done
        )
        joins = present & ~self.present & ~own_done & ~game_done
        # With flags of its own, an agent says when it is done. Without, it leaves only once.
        waits = done & ~game_done & ~own_done if self._has(after, "done") else joins & self.left
        self.left = (self.left | done) & ~joins & ~game_done
        # As in PettingZoo's games, what comes before an agent's first move counts in its return.
        raw_reward = torch.where(valid | joins, step["reward"], 0)
        return {
            "reward": torch.where(valid, step["reward"], 0),
            "raw_reward": raw_reward,
            "terminated": done & terminated,
            "done": done,
            "valid": valid,
            "info": choose(valid, step["info"], infos.blank(step["info"], self.signals)),
            "seats": {"reward": raw_reward, "done": game_done, "valid": valid},
            WAITS: waits,
        }

    def check(self, steps: dict[str, Any]) -> None:
        if WAITS not in steps:
            return
        for row, _ in steps.pop(WAITS).nonzero()[:1].tolist():
            raise SimulatorError(
                f"the game's mask left out '{list(self.seats)[row % len(self.seats)]}', which was "
                "not done, so it seems to wait for its turn. A batched game's agents all move at "
                "once; give a turn-based game as PettingZoo's own, without TorchRL's wrapper"
            )

    def _put(self, actions: Tensors) -> None:
        by_seat = {name: value.unflatten(0, (self.games, -1)) for name, value in actions.items()}
        chosen = {}
        for seat, (agent, (place, _)) in enumerate(self.seats.items()):
            (chosen[agent],) = (value[:, seat] for value in place.own(by_seat).values())
        for group, agents in self.groups.items():
            spec = self.env.full_action_spec[group, "action"]
            action = torch.stack([chosen[str(agent)] for agent in agents], 1)
            if isinstance(spec, data.OneHot):
                action = torch.nn.functional.one_hot(action, spec.n)
            self.current[group, "action"] = action.reshape(spec.shape).to(spec.dtype)

    def _show(self) -> None:
        #: The rows that the game's mask takes in, and those of them that are to move.
        self.present = self._flags(self.current, "mask", True)
        self.playing = self.present & ~self.left
        self.observation, self.mask = self._observe(self.current, self.playing), None
        if self.spaces.mask_source:
            self.mask = self._mask(self.current) | ~self.playing[:, None]

    def _for_all(self, value: Tensor) -> Tensor:
        return value.reshape(self.games).repeat_interleave(len(self.seats))

    def _rows(self, step: Any, *key: str) -> Tensor | None:
        found = {group: step.get((group, *key), None) for group in self.groups}
        return None if any(group is None for group in found.values()) else self._by_seat(found)

    def _has(self, step: Any, key: str) -> bool:
        return any(step.get((group, key), None) is not None for group in self.groups)

    def _flags(self, step: Any, key: str, default: bool) -> Tensor:
        """One for each row. A group that has no such flags gets the default."""
        if not self._has(step, key):
            return torch.full_like(self.left, default)
        found = {}
        for group, agents in self.groups.items():
            shape, flags = (self.games, len(agents)), step.get((group, key), None)
            if flags is None:
                flags = self.left.new_full(shape, default)
            found[group] = flags.reshape(self.games, -1).expand(shape)
        return self._by_seat(found)

    def _by_seat(self, by_group: Mapping[str, Tensor]) -> Tensor:
        places = (self.found[agent] for agent in self.seats)
        return torch.stack([by_group[group][:, at] for group, at in places], 1).flatten(0, 1)

    def _observe(self, step: Any, playing: Tensor) -> Tensors:
        zero, by_seat = torch.zeros_like(step["done"].reshape(self.games), dtype=torch.long), []
        state = state_of(step, self.groups) if self.spaces.teams[0].spaces.critic_only else None
        for agent, (place, index) in self.seats.items():
            group, at = self.found[agent]
            given = decoded(self.specs[agent], observation_of(step, group, at))
            seen = with_identity(given, zero + index, state)
            own = place.named(read_observation(place.spaces, seen, self.games))
            by_seat.append({TEAM: zero + place.number} | own if place.prefix else own)
        rows = {}
        for entry in self.spaces.observation:
            other = self.blanks[entry.name].expand(self.games, *entry.shape)
            values = torch.stack([own.get(entry.name, other) for own in by_seat], 1).flatten(0, 1)
            # A game may give anything for an agent that is out of play, even NaN.
            if self.can_leave and entry.name != TEAM and entry.path[-1] != INDEX:
                values = choose(playing, values, self.blanks[entry.name])
            rows[entry.name] = values
        return rows

    def _mask(self, step: Any) -> Tensor:
        mask = self.left.new_ones(self.games, len(self.seats), self.spaces.mask_size)
        for seat, (agent, (place, _)) in enumerate(self.seats.items()):
            if place.spaces.mask_source:
                group, at = self.found[agent]
                given = place.spaces.given_mask(None, step[group])
                mask[:, seat, place.flags] = given[:, at].flatten(1)
        return mask.flatten(0, 1)

    def call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        with self.randomness.in_place():
            return attributes.call(self.env, self.games, name, args, kwargs)

    def set_attr(self, name: str, values: Any) -> None:
        attributes.set_attr(attributes.torchrl_owner(self.env, name), self.games, name, values)

    def snapshot(self) -> dict[str, Any]:
        own = self.current, self.left, self.can_leave, self.randomness.state
        return self.saver.snapshot(own, self.current["done"].device)

    def restore(self, snapshot: Any) -> None:
        own = self.saver.restore(snapshot, self.current["done"].device)
        self.current, self.left, self.can_leave, self.randomness.state = own
        self._show()

    @same_threads()
    def close(self) -> None:
        self.env.close(raise_if_closed=False)
